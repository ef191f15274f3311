// Finding and mapping the files of a data source.
#pragma once

#include <chrono>
#include <lathe/options.hpp>
#include <map>
#include <memory>
#include <optional>

namespace lathe {

// The paths that the patterns of option `key` match: each pattern's in order of their names.
Strings expand_patterns(const Options& options, const char* key, const Strings& patterns);
// The same, where each must be a file that is not empty.
Strings expand_files(const Options& options, const char* key, const Strings& patterns);
// Remembers files, and knows one again under another name, as a symbolic or a hard link gives it.
class SeenFiles {
public:
    // The name under which the file was added before, if it was.
    std::optional<std::string> add(const std::string& path);
    // Rejects the option `key` in that case: the same samples would be in training and in validation.
    void add_once(const Options& options, const char* key, const std::string& path);

private:
    std::map<std::pair<uint64_t, uint64_t>, std::string> names_;  // by device and inode
};

// A tokenizer.json, and then those files beside it that hold its special tokens, chat template and generation settings.
Strings with_tokenizer_config(const std::string& tokenizer);

// What the file system says of a file. Every edit changes it, since no program can set the ctime.
struct Stamp {
    int64_t inode = 0, size = 0;
    int64_t mtime = 0, ctime = 0;  // in nanoseconds
    std::chrono::steady_clock::time_point taken;

    // None if the file cannot be reached.
    static std::optional<Stamp> of(const std::string& path);

    // An edit in the same tick of the file system's clock as the edit before it leaves the stamp as it is. So only what
    // is read after this call is sure to be the content that the stamp stands for.
    void wait_out_tick() const;

    bool operator==(const Stamp& other) const {
        return inode == other.inode && size == other.size && mtime == other.mtime && ctime == other.ctime;
    }
};

struct MappedFile {
    enum class Access { scattered, in_order };

    MappedFile() = default;
    // Throws BadInput with the path and the cause.
    explicit MappedFile(const std::string& file_path, Access access = Access::scattered);

    std::string_view view() const { return {reinterpret_cast<const char*>(bytes.get()), static_cast<size_t>(size)}; }

    std::shared_ptr<const std::byte> bytes;  // null for an empty file
    int64_t size = 0;
    std::string path;
    Stamp stamp;  // when it was mapped
};

}  // namespace lathe
