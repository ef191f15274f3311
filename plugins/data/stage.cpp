#include "stage.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <array>

#include "files.hpp"

namespace lathe {
namespace {

namespace fs = std::filesystem;

void ensure(bool succeeded) {
    if (!succeeded) throw std::system_error(errno, std::generic_category());
}

fs::path below(const fs::path& root, const std::string& path) {
    return root / fs::absolute(path).lexically_normal().relative_path();
}

Stamp stamp_of(const std::string& file) {
    const std::optional<Stamp> stamp = Stamp::of(file);
    if (!stamp) throw std::system_error(errno, std::generic_category(), file);
    return *stamp;
}

// It changes whenever one of the files does, also where a tool has restored the modification time.
std::string name_of(const Strings& files) {
    uint64_t hash = 0;
    for (const std::string& file : files) {
        const Stamp stamp = stamp_of(file);
        const std::string line = text(below({}, file), join(Ints{stamp.size, stamp.mtime, stamp.ctime}));
        hash = XXH3_64bits_withSeed(line.data(), line.size(), hash);
    }
    return text(std::hex, hash);
}

// Within one node a lock can be trusted, and it ends with its holder.
class Turn {
public:
    explicit Turn(const fs::path& folder) : file_(std::fopen((folder / "lock").c_str(), "ae"), std::fclose) {
        ensure(file_ != nullptr);
        if (flock(fileno(file_.get()), LOCK_EX | LOCK_NB) == 0) return;
        ensure(errno == EWOULDBLOCK);
        warn(text("waiting for another process, which is staging data in ", folder.string()));
        ensure(flock(fileno(file_.get()), LOCK_EX) == 0);
    }

private:
    std::unique_ptr<FILE, int (*)(FILE*)> file_;
};

}  // namespace

Stage::Stage(Options& options)
    : folder_(
          options.get("stage", "", "A folder on each node's own disk or memory, to train from a copy", Options::path)),
      options_(options) {}

std::string Stage::operator()(const std::string& path) const {
    return root_.empty() ? path : below(root_, path).string();
}

void Stage::fill(const Record& request, const Strings& files) try {
    root_.clear();
    if (folder_.empty() || request.get("survey", false)) return;
    root_ = own_folder() / name_of(files);
    if (is_whole(files)) return;
    const Turn turn(root_.parent_path());
    if (!is_whole(files)) copy(files);
} catch (const std::system_error& error) {
    options_.reject("stage", text("cannot copy the data there: ", error.what()));
}

// Anyone can write to /tmp, and must not be able to supply another's data.
fs::path Stage::own_folder() const {
    fs::create_directories(folder_);
    fs::path own = fs::path(folder_) / text("lathe-", geteuid());
    struct stat found {};
    ensure((mkdir(own.c_str(), 0700) == 0 || errno == EEXIST) && lstat(own.c_str(), &found) == 0);
    if (!S_ISDIR(found.st_mode) || found.st_uid != geteuid())
        options_.reject("stage", own.string() + " is not a folder of your own");
    return own;
}

// Cleaners of temporary folders remove single files.
bool Stage::is_whole(const Strings& files) const {
    std::error_code absent;
    return std::ranges::all_of(files, [&](const std::string& file) {
        return fs::file_size(below(root_, file), absent) == fs::file_size(file);
    });
}

void Stage::copy(const Strings& files) const {
    std::array<char, 256> host{};  // in case the folder is shared after all
    gethostname(host.data(), host.size() - 1);
    const fs::path partial = root_.parent_path() / text("partial-", host.data());
    fs::remove_all(partial);
    fs::remove_all(root_);
    uintmax_t bytes = 0;
    for (const std::string& file : files) bytes += fs::file_size(file);
    if (const uintmax_t room = fs::space(folder_).available; bytes > room)
        options_.reject("stage", text("it has room for ", room, " bytes, and the data has ", bytes));

    print(text("staging  ", bytes, " bytes in ", root_.string()));
    try {
        std::vector<Stamp> stamps;
        std::ranges::transform(files, std::back_inserter(stamps), stamp_of);
        for (const Stamp& stamp : stamps) stamp.wait_out_tick();
        for (const std::string& file : files) {
            fs::create_directories(below(partial, file).parent_path());
            fs::copy_file(file, below(partial, file), fs::copy_options::skip_existing);
        }
        if (name_of(files) != root_.filename()) options_.reject("stage", "the data changed while it was being copied");
        const int folder = open(partial.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        const bool synced = syncfs(folder) == 0;
        close(folder);
        ensure(synced);
        fs::rename(partial, root_);
    } catch (...) {
        std::error_code ignored;
        fs::remove_all(partial, ignored);
        throw;
    }
}

}  // namespace lathe
