#include "files.hpp"

#include <fcntl.h>
#include <glob.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

namespace lathe {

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

Strings with_tokenizer_config(const std::string& tokenizer) {
    Strings files{tokenizer};
    for (const char* name :
         {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "generation_config.json"}) {
        const std::string file = std::filesystem::path(tokenizer).replace_filename(name);
        if (std::filesystem::is_regular_file(file)) files.push_back(file);
    }
    return files;
}

MappedFile::MappedFile(const std::string& path, Access access) {
    const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    size = file < 0 ? -1 : lseek(file, 0, SEEK_END);
    void* start = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0) : MAP_FAILED;
    const int cause = errno;
    if (file >= 0) close(file);
    if (size == 0) return;
    require(start != MAP_FAILED, "cannot read ", path, ": ", std::strerror(cause));
    if (access == Access::scattered) madvise(start, size, MADV_RANDOM);
    bytes = {static_cast<const std::byte*>(start), [start, size = size](const std::byte*) { munmap(start, size); }};
}

}  // namespace lathe
