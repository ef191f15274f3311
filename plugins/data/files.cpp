#include "files.hpp"

#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <thread>

namespace lathe {
namespace {

constexpr int64_t nanoseconds = 1'000'000'000;

Stamp stamp_from(const struct stat& status) {
    const auto time = [](const timespec& when) { return when.tv_sec * nanoseconds + when.tv_nsec; };
    return {static_cast<int64_t>(status.st_ino), status.st_size, time(status.st_mtim), time(status.st_ctim),
            std::chrono::steady_clock::now()};
}

}  // namespace

Strings expand_patterns(const Options& options, const char* key, const Strings& patterns) {
    if (patterns.empty()) options.reject(key, "names no file");
    Strings files;
    for (const std::string& pattern : patterns) {
        glob_t matches{};
        if (std::filesystem::exists(pattern)) {
            files.push_back(pattern);
        } else if (glob(pattern.c_str(), GLOB_NOSORT, nullptr, &matches) == 0) {
            const auto added = files.insert(files.end(), matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
            std::sort(added, files.end());  // by bytes, whatever the locale
            globfree(&matches);
        } else {
            options.reject(key, "no file matches " + pattern);
        }
    }
    return files;
}

Strings expand_files(const Options& options, const char* key, const Strings& patterns) {
    Strings files = expand_patterns(options, key, patterns);
    for (const std::string& file : files) {
        if (!std::filesystem::is_regular_file(file)) options.reject(key, file + " is not a file");
        if (std::filesystem::is_empty(file)) options.reject(key, file + " is empty");
    }
    return files;
}

std::optional<std::string> SeenFiles::add(const std::string& path) {
    struct stat status {};
    if (stat(path.c_str(), &status) != 0) throw BadInput(text("cannot read ", path, ": ", std::strerror(errno)));
    const auto [entry, is_new] = names_.emplace(std::pair(status.st_dev, status.st_ino), path);
    return is_new ? std::nullopt : std::optional(entry->second);
}

void SeenFiles::add_once(const Options& options, const char* key, const std::string& path) {
    if (const auto earlier = add(path))
        options.reject(key, text("names ", path, " twice", *earlier == path ? "" : ", the first time as " + *earlier));
}

Strings with_tokenizer_config(const std::string& tokenizer) {
    Strings files{tokenizer};
    for (const char* name :
         {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "generation_config.json"}) {
        const std::string file = std::filesystem::path(tokenizer).replace_filename(name);
        if (std::filesystem::is_regular_file(file)) files.push_back(file);
    }
    return files;
}

std::optional<Stamp> Stamp::of(const std::string& path) {
    struct stat status {};
    return stat(path.c_str(), &status) == 0 ? std::optional(stamp_from(status)) : std::nullopt;
}

// It counts from when the stamp was taken, since a file server's clock may differ from ours.
void Stamp::wait_out_tick() const {
    using namespace std::chrono_literals;
    // Linux ticks at least every 10 ms. Some file systems count whole seconds, and FAT counts two.
    std::this_thread::sleep_until(taken + (ctime % nanoseconds == 0 ? 2000ms : 20ms));
}

MappedFile::MappedFile(const std::string& file_path, Access access) : path(file_path) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    struct stat status {};
    size = file >= 0 && fstat(file, &status) == 0 ? status.st_size : -1;
    stamp = stamp_from(status);
    void* start = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0) : MAP_FAILED;
    const int cause = errno;
    if (file >= 0) close(file);
    if (size == 0) return;
    require(start != MAP_FAILED, "cannot read ", path, ": ", std::strerror(cause));
    if (access == Access::scattered) madvise(start, size, MADV_RANDOM);
    bytes = {static_cast<const std::byte*>(start), [start, size = size](const std::byte*) { munmap(start, size); }};
}

}  // namespace lathe
