#include "replay.h"

static int run_command(const char *command, solver_workspace *workspace, double **arrays, FILE *replies) {
    solver_filtered_input result;
    if (!strcmp(command, "reset")) return solver_reset(workspace);
    int error = solver_filter(workspace, arrays[0], arrays[1], &result);
    if (error) return error;
    fprintf(replies, "\"status\": \"%s\", \"violated_barriers\": [", result.safe ? "safe" : "unsafe");
    for (int k = 0; k < result.violated_barrier_count; k++) {
        fprintf(replies, "%s%d", k ? ", " : "", result.violated_barriers[k]);
    }
    fprintf(replies, "], ");
    print_array(replies, "u", result.u, SOLVER_INPUT_COUNT);
    print_array(replies, "states", result.states, (SOLVER_HORIZON + 1) * SOLVER_STATE_COUNT);
    print_array(replies, "inputs", result.inputs, SOLVER_HORIZON * SOLVER_INPUT_COUNT);
    return 0;
}
