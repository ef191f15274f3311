#include "content.hpp"

#include <xxhash.h>

#include <filesystem>
#include <fstream>
#include <optional>
#include <random>
#include <thread>

namespace lathe {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int64_t least_cached_bytes = int64_t{1} << 20U;  // less is hashed as quickly as it is looked up
constexpr int64_t least_announced_bytes = int64_t{256} << 20U;

// A small file for each hash, so that processes on any number of hosts can share the folder without locks.
class HashCache {
public:
    HashCache() {
        const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
        folder_ = cache != nullptr && *cache != 0 ? fs::path(cache) : fs::path(home != nullptr ? home : "/") / ".cache";
        folder_ /= "lathe/content-hashes";
    }

    const fs::path& folder() const { return folder_; }

    std::optional<uint64_t> find(const std::string& key) const {
        uint64_t hash = 0, check = 0;
        std::ifstream(entry(key)) >> std::hex >> hash >> check;
        return check == checksum(key, hash) ? std::optional(hash) : std::nullopt;
    }

    bool add(const std::string& key, uint64_t hash) const {
        std::error_code seen_below;
        fs::create_directories(folder_, seen_below);
        std::ofstream file(entry(key));
        return static_cast<bool>(file << std::hex << hash << ' ' << checksum(key, hash) << '\n' << std::flush);
    }

private:
    // An entry that is half written, or damaged, fails it.
    static uint64_t checksum(const std::string& key, uint64_t hash) {
        return XXH3_64bits_withSeed(key.data(), key.size(), ~hash);
    }
    fs::path entry(const std::string& key) const {
        return folder_ / text(std::hex, XXH3_64bits(key.data(), key.size()));
    }

    fs::path folder_;
};

// Lines instead of a status, since the first start on a large corpus is often a batch job with a log.
class ProgressLines {
public:
    explicit ProgressLines(int64_t total) : total_(total) {
        if (is_long()) print(text("hashing  ", total >> 20U, " MiB of data; later starts find the hash in a cache"));
    }

    bool is_long() const { return total_ >= least_announced_bytes; }

    void add(int64_t bytes) {
        done_ += bytes;
        if (Clock::now() - shown_ < 10s) return;
        shown_ = Clock::now();
        print(text("hashing  ", done_ >> 20U, " of ", total_ >> 20U, " MiB"));
    }

private:
    int64_t total_;
    int64_t done_ = 0;
    Clock::time_point shown_ = Clock::now();
};

[[noreturn]] void throw_changed(const MappedFile& file) {
    throw Error(file.path + " has changed while it was being read; restore it to resume, or start a new run");
}

}  // namespace

Content::Content(std::vector<MappedFile> files, std::string method, Hasher hasher)
    : files_(std::move(files)), method_(std::move(method)), hasher_(std::move(hasher)) {}

void Content::hash_all(std::vector<std::shared_ptr<Content>> contents) {
    const auto total_bytes = [&] {
        int64_t total = 0;
        for (const auto& content : contents) total += content->bytes();
        return total;
    };
    if (total_bytes() < least_cached_bytes) {
        for (const auto& content : contents) content->hash_ = content->read_hash([](int64_t) {});
        return;
    }

    const HashCache cache;
    const auto look_up = [&](const std::shared_ptr<Content>& content) {
        const std::optional<uint64_t> cached = cache.find(content->cache_key());
        content->hash_ = cached.value_or(0);
        return cached.has_value();
    };
    std::erase_if(contents, look_up);
    // Ranks and jobs that start together each take the files in another order, and so share the reading.
    std::ranges::shuffle(contents, std::mt19937(std::random_device()()));
    ProgressLines progress(total_bytes());
    bool stored = true;
    for (const auto& content : contents) {
        if (look_up(content)) {
            progress.add(content->bytes());
            continue;
        }
        for (const MappedFile& file : content->files_) file.stamp.wait_out_tick();
        content->hash_ = content->read_hash([&](int64_t bytes) { progress.add(bytes); });
        stored = cache.add(content->cache_key(), content->hash_) && stored;
    }
    if (!stored && progress.is_long())
        warn(text("cannot write to ", cache.folder().string(),
                  ", so each start will hash the data; set XDG_CACHE_HOME"));
}

int64_t Content::bytes() const {
    int64_t total = 0;
    for (const MappedFile& file : files_) total += file.size;
    return total;
}

// The path stands in for the device, whose number differs between the hosts that mount one file system.
std::string Content::cache_key() const {
    std::string key = method_;
    for (const MappedFile& file : files_) {
        std::error_code gone;
        const Stamp& stamp = file.stamp;
        key +=
            text('\n', fs::canonical(file.path, gone), join(Ints{stamp.inode, stamp.size, stamp.mtime, stamp.ctime}));
    }
    return key;
}

uint64_t Content::read_hash(const OnProgress& on_progress) const {
    const uint64_t hash = hasher_(on_progress);
    for (const MappedFile& file : files_) {
        if (Stamp::of(file.path) != file.stamp) throw_changed(file);
    }
    return hash;
}

// `touch`, `chmod` and a new hard link also change a stamp. They must not end a run, so the content decides.
void Content::require_unchanged() {
    const std::scoped_lock lock(checking_);
    std::vector<MappedFile> now;
    const MappedFile* suspect = nullptr;
    for (size_t i = 0; i < files_.size(); ++i) {
        // A file that was moved or deleted is still mapped, with the content that it had.
        const std::optional<Stamp> stamp = Stamp::of(files_[i].path);
        if (!stamp || *stamp == files_[i].stamp) continue;
        suspect = &files_[i];
        if (stamp->size != suspect->size) throw_changed(*suspect);
        if (now.empty()) now = files_;
        now[i].stamp = *stamp;
    }
    if (suspect == nullptr) return;
    const auto again = std::make_shared<Content>(std::move(now), method_, hasher_);
    try {
        hash_all({again});
    } catch (const BadInput&) {
        throw_changed(*suspect);
    }
    if (again->hash_ != hash_) throw_changed(*suspect);
    files_ = again->files_;
}

std::string content_hash_of(const std::vector<std::shared_ptr<Content>>& contents) {
    Content::hash_all(contents);
    std::vector<uint64_t> hashes;
    hashes.reserve(contents.size());
    for (const auto& content : contents) hashes.push_back(content->hash());
    return text(std::hex, XXH3_64bits(hashes.data(), hashes.size() * sizeof hashes[0]));
}

}  // namespace lathe
