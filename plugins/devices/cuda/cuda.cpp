#include <lathe/device.hpp>
#include <lathe/kernel/cuda_status.hpp>
#include <lathe/portable.hpp>

namespace lathe {
namespace {

using cuda::check;

constexpr const char* visibility = "CUDA_VISIBLE_DEVICES";

Record abilities(int64_t architecture) {
    return {{"architecture", architecture}, {"fp8_products", architecture >= 89}, {"autotunes", true}};
}

// What selects each GPU in a child process. A scheduler may already have narrowed them, by number or UUID.
Strings visible_names(int count) {
    const char* narrowed = std::getenv(visibility);
    std::istringstream listed(narrowed != nullptr ? narrowed : "");
    Strings names(count);
    for (int i = 0; i < count; ++i) {
        if (!std::getline(listed, names[i], ',')) names[i] = text(i);
    }
    return names;
}

std::string driver_needed() {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    constexpr int major = CUDART_VERSION / 1000;
    return text(driver == 0 ? "there is no NVIDIA driver"
                            : text("the NVIDIA driver is for CUDA ", driver / 1000, '.', driver % 1000 / 10),
                ", and this build needs one for CUDA ", major,
                major == 12   ? ", 525 or later"
                : major == 13 ? ", 580 or later"
                              : "");
}

// One of the visible GPUs, with all work on one stream.
class Cuda {
public:
    explicit Cuda(Options& options)
        : survey_(options.get("survey", false, "Only describe the GPUs, and occupy none")),
          assume_(options.get("assume", false, "Describe a GPU even where there is none")),
          assumed_(options.count("architecture", 90, "Of that GPU")),
          index_(options.count("index", 0, "Which of the visible GPUs, counted round and round", 0)) {
        const Ints known{50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121};
        if (std::ranges::count(known, assumed_) == 0)
            options.reject("architecture",
                           "no GPU has that compute capability; an A100 has 80, an H100 90 and a B200 100");
    }
    Cuda(const Cuda&) = delete;
    Cuda& operator=(const Cuda&) = delete;
    ~Cuda() {
        if (stream_ != nullptr) cudaStreamDestroy(stream_);
    }

    static Record facts() { return {{"priority", 10}}; }

    Record open() {
        int count = 0;
        const cudaError_t status = cudaGetDeviceCount(&count);
        if (status != cudaSuccess && assume_)
            return abilities(assumed_).set("hardware", text("assumed to be sm_", assumed_));
        if (status == cudaErrorInsufficientDriver) return {{"unavailable", driver_needed()}};
        if (status != cudaSuccess) return {{"unavailable", cudaGetErrorString(status)}};
        cudaDeviceProp card{};
        const auto chosen = static_cast<int>(index_ % count);
        check(cudaGetDeviceProperties(&card, chosen), "reading the GPU's properties");
        size_t free = card.totalGlobalMem;
        if (!survey_) {
            check(cudaSetDevice(chosen), "choosing a GPU");
            check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
            size_t total = 0;
            check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
        }
        int runtime = 0;
        int driver = 0;
        check(cudaRuntimeGetVersion(&runtime), "reading the runtime's version");
        check(cudaDriverGetVersion(&driver), "reading the driver's version");
        Record facts = abilities(10 * card.major + card.minor);
        facts.merge({{"hardware", std::string(card.name)},
                     {"unit", text(card.pciDomainID, ':', card.pciBusID, ':', card.pciDeviceID)},
                     {"cuda_runtime", runtime},
                     {"cuda_driver", driver},
                     {"free_memory", static_cast<int64_t>(free) - library_reserve},
                     {"collective_memory", nccl_reserve}});
        if (!survey_) facts.set("opened", true);
        if (survey_) facts.merge({{"units", visible_names(count)}, {"unit_variable", visibility}, {"side_by_side", 4}});
        return facts;
    }

    void* stream() const { return stream_; }

    static void* allocate(int32_t memory, int64_t bytes) {
        void* data = nullptr;
        check(memory == LATHE_DEVICE_MEMORY ? cudaMalloc(&data, bytes)
                                            : cudaHostAlloc(&data, bytes, cudaHostAllocDefault),
              text("allocating ", bytes, " bytes").c_str());
        return data;
    }

    // Work in flight may still use the memory.
    void release(int32_t memory, void* data) {
        cudaStreamSynchronize(stream_);
        memory == LATHE_DEVICE_MEMORY ? cudaFree(data) : cudaFreeHost(data);
    }

    void copy(void* to, const void* from, int64_t bytes) {
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copying");
    }

    void wait() { check(cudaStreamSynchronize(stream_), "running kernels"); }

    void begin_recording() {
        check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "starting to record a graph");
    }

    void* end_recording() {
        cudaGraph_t graph = nullptr;
        check(cudaStreamEndCapture(stream_, &graph), "recording a graph");
        cudaGraphExec_t ready = nullptr;
        const cudaError_t status = cudaGraphInstantiate(&ready, graph, 0);
        cudaGraphDestroy(graph);
        check(status, "preparing a graph");
        return ready;
    }

    void replay(void* recording) {
        check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(recording), stream_), "replaying a graph");
    }
    static void discard(void* recording) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(recording)); }

private:
    // For the code and handles that cuBLASLt and cuDNN load at their first call.
    static constexpr int64_t library_reserve = int64_t{512} << 20U;
    // For NCCL's kernels, and the buffers of its channels and of each peer.
    static constexpr int64_t nccl_reserve = int64_t{1536} << 20U;

    bool survey_, assume_;
    int64_t assumed_, index_;
    cudaStream_t stream_ = nullptr;
};

LATHE_PLUGIN(device<Cuda>({LATHE_DEVICE_NAME, "An NVIDIA GPU: cuBLASLt, cuDNN and CUDA graphs"}));

}  // namespace
}  // namespace lathe
