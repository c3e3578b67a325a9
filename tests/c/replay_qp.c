#include "replay.h"

static int solve_and_print(solver_workspace *workspace, FILE *replies) {
    const int n = SOLVER_VARIABLE_COUNT, p = SOLVER_EQUALITY_COUNT, m = SOLVER_INEQUALITY_COUNT;
    solver_result result;
    int error = solver_solve(workspace, &result);
    if (error) return error;
    fprintf(replies, "\"status\": \"%s\", ", solver_get_status_name(result.status));
    fprintf(replies, "\"method\": %d, \"iterations\": %d, ", result.method, result.iterations);
    fprintf(replies, "\"factorizations\": %d, ", result.factorizations);
#define PRINT_FIELD(field, count) print_array(replies, #field, result.field, count)
    PRINT_FIELD(x, n), PRINT_FIELD(y_eq, p), PRINT_FIELD(y_ineq, m), PRINT_FIELD(y_bound, n), PRINT_FIELD(ray, n);
    PRINT_FIELD(violation_eq, p), PRINT_FIELD(violation_ineq, m);
    PRINT_FIELD(certificate_eq, p), PRINT_FIELD(certificate_ineq, m), PRINT_FIELD(certificate_bound, n);
    print_array(replies, "objective", &result.objective, 1);
    print_array(replies, "violation", &result.violation, 1);
    return 0;
}

static int run_command(const char *command, solver_workspace *workspace, double **arrays, FILE *replies) {
    if (!strcmp(command, "update")) {
        solver_data data = {
            .P = arrays[0], .A = arrays[1], .G = arrays[2], .q = arrays[3], .b = arrays[4], .h_lower = arrays[5],
            .h = arrays[6], .lb = arrays[7], .ub = arrays[8], .penalty_eq = arrays[9], .penalty_ineq = arrays[10],
            .priority_eq = arrays[11], .priority_ineq = arrays[12], .offset = arrays[13]};
        return solver_update(workspace, &data);
    }
    if (!strcmp(command, "warm_start")) return solver_warm_start(workspace, arrays[0], arrays[1], arrays[2], arrays[3]);
    if (!strcmp(command, "solve")) return solve_and_print(workspace, replies);
    if (!strcmp(command, "solve_without_result")) return solver_solve(workspace, NULL);
    if (!strcmp(command, "update_without_data")) return solver_update(workspace, NULL);
    if (!strcmp(command, "start_without_workspace")) return solver_init(NULL);
    abort();
}
