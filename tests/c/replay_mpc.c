#include "replay.h"

static int step_and_print(solver_workspace *workspace, const double *state, FILE *replies) {
    solver_action action;
    int error = solver_step(workspace, state, &action);
    if (error) return error;
    fprintf(replies, "\"status\": \"%s\", \"iterations\": %d, ", solver_get_status_name(action.status), action.iterations);
    print_array(replies, "u", action.u, SOLVER_INPUT_COUNT);
    print_array(replies, "states", action.states, (SOLVER_HORIZON + 1) * SOLVER_STATE_COUNT);
    print_array(replies, "inputs", action.inputs, SOLVER_HORIZON * SOLVER_INPUT_COUNT);
    print_array(replies, "final_time", &action.final_time, 1);
    return 0;
}

static int run_command(const char *command, solver_workspace *workspace, double **arrays, FILE *replies) {
    if (!strcmp(command, "step")) return step_and_print(workspace, arrays[0], replies);
    if (!strcmp(command, "parameter")) return solver_set_parameter(workspace, (int)arrays[0][0], arrays[1]);
    if (!strcmp(command, "schedule")) return solver_set_schedule(workspace, (int)arrays[0][0], arrays[1]);
    if (!strcmp(command, "previous_input")) return solver_set_previous_input(workspace, arrays[0]);
    if (!strcmp(command, "reset")) return solver_reset(workspace, arrays[0], arrays[1]);
    abort();
}
