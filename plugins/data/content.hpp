// Identifies mapped data by all of its content, and notices when that changes under a run.
#pragma once

#include <functional>
#include <mutex>

#include "files.hpp"

namespace lathe {

// Is told each count of bytes that has been read.
using OnProgress = std::function<void(int64_t)>;

// The content of a file, or of files that only make sense together.
class Content {
public:
    // It opens the files anew, by their paths.
    using Hasher = std::function<uint64_t(const OnProgress&)>;

    // `method` names all that decides the hash besides the files' bytes.
    Content(std::vector<MappedFile> files, std::string method, Hasher hasher);

    // Gives each its hash. Those that the user's cache lacks are read, with progress shown, and added to it.
    static void hash_all(std::vector<std::shared_ptr<Content>> contents);
    uint64_t hash() const { return hash_; }

    // Calls `read`, and throws an Error that names the file instead of letting the caller use changed content.
    template <class Read>
    void watch(const Read& read) {
        require_unchanged();  // reading past the end of a file that was cut short would end the process
        try {
            read();
        } catch (const BadInput&) {
            require_unchanged();
            throw;
        }
        require_unchanged();
    }

private:
    int64_t bytes() const;
    std::string cache_key() const;
    uint64_t read_hash(const OnProgress& on_progress) const;
    void require_unchanged();

    std::vector<MappedFile> files_;
    std::string method_;
    Hasher hasher_;
    uint64_t hash_ = 0;
    std::mutex checking_;
};

// The fact `content_hash` of a source that reads these, in this order.
std::string content_hash_of(const std::vector<std::shared_ptr<Content>>& contents);

}  // namespace lathe
