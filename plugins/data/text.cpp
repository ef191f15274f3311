#include <xxhash.h>

#include <filesystem>
#include <fstream>

#include "compression.hpp"
#include "files.hpp"
#include "stage.hpp"
#include "windows.hpp"

namespace lathe {
namespace {

// The same text gives the same bytes however it was saved: no byte-order mark, \n for \r\n or \r, no blank line at
// either end, and a final newline.
std::string read_text(const Options& options, const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) options.reject("files", "cannot read " + path);
    std::string bytes(std::istreambuf_iterator<char>(file), {});
    try {
        if (!compression_of(bytes).empty()) bytes = decompress(bytes);
    } catch (const BadInput& error) {
        options.reject("files", text(path, ": ", error.what()));
    }
    if (const size_t zero = bytes.find('\0'); zero != std::string::npos) {
        options.reject("files", text(path, " has a zero byte at offset ", zero, "; save it as UTF-8 text"));
    }
    size_t kept = 0;
    for (size_t i = bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0; i < bytes.size(); ++i) {
        if (bytes[i] != '\r' || bytes[i + 1] != '\n') bytes[kept++] = bytes[i] == '\r' ? '\n' : bytes[i];
    }
    bytes.resize(kept);
    bytes.erase(bytes.find_last_not_of('\n') + 1).erase(0, bytes.find_first_not_of('\n'));
    if (bytes.empty()) options.reject("files", path + " is empty");
    bytes += '\n';
    return bytes;
}

void require_room(const Options& options, uintmax_t bytes) {
    constexpr uintmax_t most_bytes = uintmax_t{4} << 30U;
    if (bytes > most_bytes)
        options.reject("files", text("they have ", bytes,
                                     " bytes, and text is held in memory up to 4 GiB; `lathe prepare` takes any size"));
}

class Text {
public:
    explicit Text(Options& options)
        : patterns_(options.get("files", Strings(), "Text files or globs, joined in this order", Options::path)),
          windows_(options),
          stage_(options),
          options_(options) {}

    Record open(const Record& request) {
        Stream stream;
        uint64_t fingerprint = 0;
        if (!request.get<bool>("synthetic")) {
            const Strings paths = expand_files(options_, "files", patterns_);
            SeenFiles seen;
            uintmax_t stored_bytes = 0;
            for (const std::string& path : paths) {
                seen.add_once(options_, "files", path);
                stored_bytes += std::filesystem::file_size(path);
            }
            require_room(options_, stored_bytes);
            stage_.fill(request, paths);
            for (const std::string& path : paths) {
                const auto bytes = std::make_shared<const std::string>(read_text(options_, stage_(path)));
                fingerprint = XXH3_64bits_withSeed(bytes->data(), bytes->size(), fingerprint);
                stream.append(
                    {path, {bytes, std::as_bytes(std::span(*bytes)).data()}, {{1}, 0, std::ssize(*bytes)}, nullptr});
                require_room(options_, stream.size());  // compressed files have grown
            }
        }
        return windows_.open(request, std::move(stream), 256)
            .merge({{"bytes", true}, {"bytes_per_token", 1.0}, {"fingerprint", text(std::hex, fingerprint)}});
    }

    double fill(Split split, int64_t first, std::span<const LatheArray> fields) const {
        return windows_.fill(split, first, fields);
    }

private:
    Strings patterns_;
    Windows windows_;
    Stage stage_;
    Options options_;
};

LATHE_PLUGIN(data_source<Text>({"text", "The bytes of text files, held in memory"}));

}  // namespace
}  // namespace lathe
