// Finding and mapping the files of a data source.
#pragma once

#include <lathe/options.hpp>
#include <memory>

namespace lathe {

// The paths that the patterns of option `key` match: each pattern's in order of their names.
Strings expand_patterns(const Options& options, const char* key, const Strings& patterns);
// The same, where each must be a file that is not empty.
Strings expand_files(const Options& options, const char* key, const Strings& patterns);
// A tokenizer.json, and then those files beside it that hold its special tokens, chat template and generation settings.
Strings with_tokenizer_config(const std::string& tokenizer);

struct MappedFile {
    enum class Access { scattered, in_order };

    MappedFile() = default;
    // Throws BadInput with the path and the cause.
    explicit MappedFile(const std::string& path, Access access = Access::scattered);

    std::string_view view() const { return {reinterpret_cast<const char*>(bytes.get()), static_cast<size_t>(size)}; }

    std::shared_ptr<const std::byte> bytes;  // null for an empty file
    int64_t size = 0;
};

}  // namespace lathe
