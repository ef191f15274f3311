// A simulated GPU behind the CUDA runtime's own interface. It checks indexing, synchronisation and the host's
// discipline; it says nothing of speed. Work runs only when the host waits, device memory is inaccessible at any
// other time, and a recording fails on an allocation or a wait.
//
//   LATHE_SIMULATED_SM      the architecture (default 90)
//   LATHE_SIMULATED_CARDS   how many GPUs it reports
//   LATHE_SIMULATED_MEMORY  free bytes
//   LATHE_SIMULATED_COUNTS  a file that receives the counts of waits and replays at exit
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#pragma GCC visibility push(default)

namespace simulated {

struct Position {
    uint3 thread;
    uint3 block;
    uint3 block_size;
};

extern Position position;

int architecture();
void enqueue(cudaStream_t stream, std::function<void()> work);

// Runs `thread` once for each thread of each block, as fibers that switch at barriers and shuffles.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& thread);
void barrier();
float shuffle_xor(float value, unsigned distance);

[[noreturn]] void fault(const char* what);

}  // namespace simulated

#pragma GCC visibility pop
