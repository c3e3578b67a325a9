/* Usage: PROGRAM SCRIPT REPLIES...  A thread for each reply file runs the script on a workspace of its own.
 * A script line is a command and its arrays, each a count and that many numbers. A reply is one line of JSON. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "solver.h"

enum { MAX_ARRAY_COUNT = 16, MAX_THREAD_COUNT = 2, FILL_BYTE = 0xA5 };

/* Run a command that is specific to the kind of export, print its reply's fields, and return the error code. */
static int run_command(const char *command, solver_workspace *workspace, double **arrays, FILE *replies);

static void print_array(FILE *replies, const char *key, const double *values, int count) {
    if (!values) return;
    fprintf(replies, "\"%s\": [", key);
    for (int i = 0; i < count; i++) {
        fprintf(replies, isfinite(values[i]) ? "%s%.17g" : "%sNaN", i ? ", " : "", values[i]);
    }
    fprintf(replies, "], ");
}

static void read_arrays(FILE *script, double **arrays) {
    int count;
    for (int k = 0; fscanf(script, "%d", &count) == 1; k++) {
        arrays[k] = count ? malloc(count * sizeof(double)) : NULL; /* Exactly sized, for Valgrind. */
        for (int i = 0; i < count; i++) {
            if (fscanf(script, "%lf", &arrays[k][i]) != 1) abort();
        }
    }
}

static size_t count_used_bytes(const solver_workspace *workspace) {
    size_t count = sizeof *workspace;
    while (count && ((const unsigned char *)workspace)[count - 1] == FILL_BYTE) count--;
    return count;
}

static void *run_script(void *argument) {
    const char **paths = argument;
    FILE *script = fopen(paths[0], "r"), *replies = fopen(paths[1], "w");
    solver_workspace *workspace = malloc(sizeof *workspace);
    char command[32];
    while (fscanf(script, "%31s", command) == 1) {
        double *arrays[MAX_ARRAY_COUNT] = {0};
        int error = 0;
        read_arrays(script, arrays);
        fprintf(replies, "{");
        if (!strcmp(command, "init")) {
            error = solver_init(workspace);
        } else if (!strcmp(command, "fill")) {
            memset(workspace, FILL_BYTE, sizeof *workspace);
        } else if (!strcmp(command, "usage")) {
            fprintf(replies, "\"usage\": %f, ", (double)count_used_bytes(workspace) / sizeof *workspace);
        } else if (!strcmp(command, "move")) {
            solver_workspace *copy = memcpy(malloc(sizeof *workspace), workspace, sizeof *workspace);
            free(workspace);
            workspace = copy;
        } else if (!strcmp(command, "limit")) {
            error = solver_set_max_iterations(workspace, (int)arrays[0][0]);
        } else {
            error = run_command(command, workspace, arrays, replies);
        }
        fprintf(replies, "\"error\": %d, \"message\": \"%s\"}\n", error, solver_get_error_message(error));
        for (int k = 0; k < MAX_ARRAY_COUNT; k++) free(arrays[k]);
    }
    free(workspace);
    fclose(script);
    fclose(replies);
    return NULL;
}

int main(int argument_count, char **arguments) {
    pthread_t threads[MAX_THREAD_COUNT];
    const char *paths[MAX_THREAD_COUNT][2];
    for (int k = 0; k < argument_count - 2; k++) {
        paths[k][0] = arguments[1];
        paths[k][1] = arguments[2 + k];
        pthread_create(&threads[k], NULL, run_script, paths[k]);
    }
    for (int k = 0; k < argument_count - 2; k++) pthread_join(threads[k], NULL);
    return 0;
}
