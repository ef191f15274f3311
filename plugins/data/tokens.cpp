// Flat token files: those of `lathe prepare`, nanoGPT's bare ids, and llm.c's, which follow a header of 256 words.
#include <xxhash.h>

#include <array>
#include <cstring>
#include <filesystem>
#include <set>

#include "files.hpp"
#include "manifest.hpp"
#include "stage.hpp"
#include "windows.hpp"

namespace lathe {
namespace {

struct HeaderKind {
    int32_t magic;
    int32_t version;
    int width;
    int64_t vocab;
};

constexpr int64_t header_bytes = 1024;
constexpr std::array header_kinds{HeaderKind{20240520, 1, 2, 50257}, HeaderKind{20240801, 7, 4, 128256}};

// How much of each file the fingerprint and the checks at start-up read.
constexpr int64_t sampled_stretches = 16;
constexpr int64_t stretch_ids = 1024;

class Tokens {
public:
    explicit Tokens(Options& options)
        : folder_(options.get("folder", "", "What `lathe prepare` wrote; no other key but `length` is then needed",
                              Options::path)),
          patterns_(options.get("files", Strings(), "Token files or globs, joined in this order", Options::path)),
          validation_patterns_(
              options.get("val_files", Strings(), "Validation files, instead of a split", Options::path)),
          bits_(
              options.count("bits", 0, "Of an id in a file without a header: 16 or 32; 0 picks by the vocabulary", 0)),
          vocab_(options.count("vocab", 0, "Of the tokenizer; 0 takes the header's, or else the model's", 0)),
          windows_(options),
          stage_(options),
          options_(options) {
        const bool described = !patterns_.empty() || !validation_patterns_.empty() || bits_ != 0 || vocab_ != 0 ||
                               !windows_.has_default_split() || windows_.marks.bos >= 0 || windows_.marks.eos >= 0;
        if (!folder_.empty() && described)
            options.reject("folder",
                           "has a manifest, so files, val_files, split, bits, vocab, bos and eos must be left out");
        if (bits_ != 0 && bits_ != 16 && bits_ != 32) options.reject("bits", "must be 16 or 32");
        if (vocab_ > INT32_MAX) options.reject("vocab", text("must be at most ", INT32_MAX));
        if (!validation_patterns_.empty() && !windows_.has_default_split())
            options.reject("split", "has no effect once `val_files` is given");
    }

    Record open(const Record& request) {
        model_vocab_ = request.get<int64_t>("vocab");
        const bool synthetic = request.get<bool>("synthetic");
        if (!folder_.empty() && (!synthetic || std::filesystem::exists(folder_ + "/manifest.json")))
            return open_folder(request);
        if (synthetic) return windows_.open(request, {}, vocab());
        const Strings training = expand_files(options_, "files", patterns_),
                      validation = validation_patterns_.empty()
                                       ? Strings()
                                       : expand_files(options_, "val_files", validation_patterns_);
        std::set<std::filesystem::path> trained_on;
        for (const std::string& path : training) trained_on.insert(std::filesystem::canonical(path));
        Strings all = training;
        for (const std::string& path : validation) {
            if (trained_on.contains(std::filesystem::canonical(path)))
                options_.reject("val_files", path + " is among the training files too");
            all.push_back(path);
        }
        stage_.fill(request, all);
        for (const std::string& path : training) add("files", path);
        const int64_t boundary = validation.empty() ? -1 : stream_.size();
        for (const std::string& path : validation) add("val_files", path);
        return windows_.open(request, stream_, vocab(), boundary)
            .set("fingerprint", text(std::hex, fingerprint_, '-', boundary + 1));
    }

    double fill(Split split, int64_t first, std::span<const LatheArray> fields) const {
        return windows_.fill(split, first, fields);
    }

private:
    Record open_folder(const Record& request) {
        const Manifest manifest(options_, folder_);
        vocab_ = manifest.vocab;
        bits_ = manifest.bits;
        windows_.marks.bos = manifest.bos;
        windows_.marks.eos = manifest.eos;
        Record facts;
        if (const std::string tokenizer = std::filesystem::path(folder_) / "tokenizer.json";
            std::filesystem::exists(tokenizer))
            facts.set("kept_files", with_tokenizer_config(tokenizer));
        if (request.get<bool>("synthetic")) return facts.merge(windows_.open(request, {}, vocab_));
        stage_.fill(request, {manifest.training.path, manifest.validation.path});
        add("folder", manifest.training.path);
        const Manifest::Part& validation = manifest.validation;
        if (validation.tokens > 0) add("folder", validation.path);
        facts.merge(windows_.open(request, stream_, vocab_, manifest.training.tokens));
        if (const auto& scored = facts.has("evaluates") ? manifest.training : validation; scored.text_bytes > 0)
            facts.set("bytes_per_token", static_cast<double>(scored.text_bytes) / static_cast<double>(scored.tokens));
        return facts.set("fingerprint", text(manifest.training.checksum.substr(0, 16), '-',
                                             validation.checksum.substr(0, 16), '-', std::hex, fingerprint_));
    }

    int64_t vocab() const {
        if (vocab_ == 0 && model_vocab_ == 0)
            options_.reject("vocab", "no manifest or file header gives the vocabulary; set model.vocab");
        return vocab_ > 0 ? vocab_ : model_vocab_;
    }

    Shard read_layout(const char* key, const std::string& path) {
        const auto [mapped, bytes] = MappedFile(path);
        std::array<int32_t, 3> header{};  // magic, version, count
        std::memcpy(header.data(), mapped.get(), std::min<size_t>(sizeof header, bytes));
        for (const HeaderKind& kind : header_kinds) {
            if (header[0] != kind.magic) continue;
            if (header[1] != kind.version)
                options_.reject(key, text(path, " has version ", header[1], ", not ", kind.version));
            if (header[2] <= 0 || bytes != header_bytes + int64_t{header[2]} * kind.width) {
                options_.reject(key,
                                text(path, " has ", bytes, " bytes, but its header counts ", header[2], " tokens"));
            }
            if (bits_ != 0 && bits_ != 8 * kind.width)
                options_.reject("bits", text("the header of ", path, " says ", 8 * kind.width));
            if (vocab_ == 0) vocab_ = kind.vocab;
            return {path, {mapped, mapped.get() + header_bytes}, header[2], kind.width, header_bytes};
        }
        const int width = bits_ != 0 ? static_cast<int>(bits_ / 8) : vocab() > 65536 ? 4 : 2;
        if (bytes % width != 0)
            options_.reject(key, text(path, " has ", bytes, " bytes: no whole count of ", 8 * width, "-bit ids"));
        return {path, mapped, bytes / width, width, 0};
    }

    void add(const char* key, const std::string& path) {
        const Shard shard = read_layout(key, stage_(path));
        const int64_t first = stream_.size();
        stream_.append(shard);
        std::vector<int32_t> ids(std::min(stretch_ids, shard.count));
        bool halves = shard.width == 2 && shard.header_bytes == 0 && bits_ == 0 && shard.count >= 64;
        for (int64_t stretch = 0; stretch < sampled_stretches; ++stretch) {
            const int64_t start = (shard.count - std::ssize(ids)) * stretch / (sampled_stretches - 1);
            stream_.read(first + start, ids, vocab());
            fingerprint_ = XXH3_64bits_withSeed(ids.data(), ids.size() * sizeof ids[0], fingerprint_ + shard.count);
            for (size_t i = 1 - start % 2; i < ids.size(); i += 2) halves = halves && ids[i] <= 3;
        }
        if (halves && vocab() > 16) {
            options_.reject("bits",
                            path + " looks like 32-bit ids, since every second 16-bit one is tiny; say 16 or 32");
        }
    }

    std::string folder_;
    Strings patterns_;
    Strings validation_patterns_;
    int64_t bits_;
    int64_t vocab_;
    Windows windows_;
    Stage stage_;
    Options options_;
    int64_t model_vocab_ = 0;
    Stream stream_;
    uint64_t fingerprint_ = 0;
};

LATHE_PLUGIN(data_source<Tokens>({"tokens", "A prepared folder, or nanoGPT and llm.c token files, memory-mapped"}));

}  // namespace
}  // namespace lathe
