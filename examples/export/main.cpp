#include <array>
#include <cmath>
#include <cstdio>
#include <memory>

#include "brake.h"

int main() {
    auto workspace = std::make_unique<brake_workspace>();
    int error = brake_init(workspace.get());
    std::array<double, BRAKE_EQUALITY_COUNT> b{-1.0, 3.0};  // The state, which is too fast to stop before the limit.
    for (int step = 0; step <= 100 && !error; step++) {
        brake_data data{};
        data.b = b.data();
        brake_result result;
        if ((error = brake_update(workspace.get(), &data)) || (error = brake_solve(workspace.get(), &result))) break;
        if (step % 20 == 0) {
            std::printf("step %d: %s, distance %.3f\n", step, brake_get_status_name(result.status), std::abs(b[0]));
        }
        const double acceleration = result.x[2], dt = 0.1;
        b[0] += dt * b[1] + dt * dt / 2 * acceleration;
        b[1] += dt * acceleration;
    }
    if (error) std::fprintf(stderr, "%s\n", brake_get_error_message(error));
    return error;
}
