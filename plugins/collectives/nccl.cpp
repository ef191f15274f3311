// Ranks on GPUs. All transfers share one stream beside the kernels', so every rank runs them in the same order.
#include <nccl.h>

#include <filesystem>
#include <fstream>
#include <lathe/collective.hpp>
#include <lathe/kernel/cuda_status.hpp>
#include <lathe/portable.hpp>
#include <map>
#include <mutex>
#include <thread>

namespace lathe {
namespace {

void check(ncclResult_t status, const char* doing) {
    if (status != ncclSuccess)
        throw Error(text("NCCL failed while ", doing, ": ", ncclGetErrorString(status), "; NCCL_DEBUG=WARN says more"));
}

// With NVLS the switch adds up the values, in an order that changes from run to run.
void exclude_nvls(bool speaks) {
    constexpr const char* variable = "NCCL_NVLS_ENABLE";
    if (const char* given = std::getenv(variable); speaks && given != nullptr && std::string_view(given) != "0")
        warn(text("train.deterministic overrides ", variable, '=', given, ", since NVLS does not repeat its bits"));
    setenv(variable, "0", 1);
}

// Communicators, the stream and the event end with the process: destroying one waits for ranks that may be gone.
class Nccl {
public:
    static Record facts() { return {{"device", LATHE_DEVICE_NAME}}; }

    void open(const Record& request, void* stream) {
        request_ = request;
        if (int loaded = 0; ncclGetVersion(&loaded) == ncclSuccess && loaded / 100 < NCCL_VERSION_CODE / 100) {
            warn(text("NCCL ", loaded, " was loaded, but Lathe was built for ", NCCL_VERSION_CODE,
                      "; if a transfer fails, put that version's folder first on LD_LIBRARY_PATH"));
        }
        kernels_ = static_cast<cudaStream_t>(stream);
        if (request.get<bool>("local")) setenv("NCCL_SOCKET_IFNAME", "lo", 1);
        if (request.get<bool>("shared_unit")) {
            // NCCL refuses two ranks of one host on one card.
            setenv("NCCL_HOSTID", text("lathe-", request.get<int64_t>("rank")).c_str(), 1);
            setenv("NCCL_IB_DISABLE", "1", 1);
        }
        if (request.get<bool>("deterministic")) exclude_nvls(request.get<int64_t>("rank") == 0);
        int least = 0, greatest = 0;
        cuda::check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "creating a stream");
        cuda::check(cudaStreamCreateWithPriority(&transfers_, cudaStreamNonBlocking, greatest), "creating a stream");
        cuda::check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "creating an event");
        group(1);
    }

    void reduce(int64_t stride, int32_t reduction, Transfers parts) {
        together(stride, [&](ncclComm_t ranks) {
            for (const LatheTransfer& part : parts) {
                check(ncclAllReduce(part.data, part.data, part.bytes / sizeof(float), ncclFloat,
                                    reduction == LATHE_SUM ? ncclSum : ncclMax, ranks, transfers_),
                      "reducing");
            }
        });
    }

    void broadcast(int64_t stride, Transfers parts) {
        together(stride, [&](ncclComm_t ranks) {
            for (const auto& [data, bytes, peer] : parts)
                check(ncclBroadcast(data, data, bytes, ncclChar, static_cast<int>(peer / stride), ranks, transfers_),
                      "broadcasting");
        });
    }

    void exchange(Transfers sends, Transfers receives) {
        together(1, [&](ncclComm_t ranks) {
            for (const auto& [data, bytes, peer] : sends)
                check(ncclSend(data, bytes, ncclChar, static_cast<int>(peer), ranks, transfers_), "sending");
            for (const auto& [data, bytes, peer] : receives)
                check(ncclRecv(data, bytes, ncclChar, static_cast<int>(peer), ranks, transfers_), "receiving");
        });
    }

    void join() { order(transfers_, kernels_); }

    void inspect() {
        const std::lock_guard lock(mutex_);
        for (const auto& entry : groups_) {
            ncclResult_t status = ncclSuccess;
            check(ncclCommGetAsyncError(entry.second, &status), "reading its state");
            if (status != ncclInProgress) check(status, "transferring");
        }
    }

private:
    void order(cudaStream_t first, cudaStream_t second) {
        cuda::check(cudaEventRecord(event_, first), "ordering two streams");
        cuda::check(cudaStreamWaitEvent(second, event_, 0), "ordering two streams");
    }

    template <class Calls>
    void together(int64_t stride, const Calls& calls) {
        ncclComm_t ranks = group(stride);
        order(kernels_, transfers_);
        check(ncclGroupStart(), "starting transfers");
        calls(ranks);
        check(ncclGroupEnd(), "starting transfers");
    }

    // The first rank of a group leaves its id in the launch's folder. The host times the others' wait.
    ncclUniqueId shared_id(int64_t stride, int64_t rank) const {
        const std::string file = text(request_.get<std::string>("folder"), "/nccl-", stride, '-', rank % stride);
        ncclUniqueId id{};
        if (rank < stride) {
            check(ncclGetUniqueId(&id), "making an id");
            if (!std::ofstream(file + ".partial", std::ios::binary).write(id.internal, sizeof id).flush())
                throw Error("cannot write " + file);
            std::filesystem::rename(file + ".partial", file);
        }
        while (!std::ifstream(file, std::ios::binary).read(id.internal, sizeof id))
            std::this_thread::sleep_for(std::chrono::milliseconds(20));
        return id;
    }

    ncclComm_t group(int64_t stride) {
        if (const auto known = groups_.find(stride); known != groups_.end()) return known->second;
        const auto rank = request_.get<int64_t>("rank");
        ncclComm_t made = nullptr;
        check(ncclCommInitRank(&made, static_cast<int>(request_.get<int64_t>("ranks") / stride),
                               shared_id(stride, rank), static_cast<int>(rank / stride)),
              "connecting");
        const std::lock_guard lock(mutex_);
        return groups_[stride] = made;
    }

    Record request_;
    cudaStream_t kernels_ = nullptr, transfers_ = nullptr;
    cudaEvent_t event_ = nullptr;
    std::mutex mutex_;
    std::map<int64_t, ncclComm_t> groups_;
};

#ifndef LATHE_COLLECTIVE_NAME
#define LATHE_COLLECTIVE_NAME "nccl"
#endif

LATHE_PLUGIN(collective<Nccl>({LATHE_COLLECTIVE_NAME, "Ranks on NVIDIA GPUs. NCCL's own variables apply"}));

}  // namespace
}  // namespace lathe
