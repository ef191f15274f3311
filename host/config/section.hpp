// One table of an experiment, as the plugin or part of the host that owns it reads it.
#pragma once

#include <lathe/options.hpp>

#include "config/setting.hpp"

struct LatheOptions {};

namespace lathe::host {

class Section : public LatheOptions {
public:
    struct Option {
        std::string key;
        Value fallback;
        Value value;
        std::string help;
        int32_t flags;
    };

    // Nothing in an incidental section is part of a run's identity.
    Section(std::string path, Setting table, bool incidental = false);

    Options options() { return Options(this); }
    Value declare(const std::string& key, const Value& fallback, const std::string& help, int32_t flags);
    [[noreturn]] void reject(const std::string& key, const std::string& reason) const;

    // A sub-table, empty where the file has none.
    Setting table(const std::string& key);
    // A key that the caller reads from `given` itself.
    void accept(const std::string& key) { accepted_.push_back(key); }

    // Refuses the first key that nobody has declared.
    void refuse_unknown() const;
    // Refuses only a key that looks like a declared one: that explains a failure better than its consequence does.
    void refuse_misspelt() const;

    const std::string& path() const { return path_; }
    const Setting& given() const { return table_; }
    const std::vector<Option>& declared() const { return declared_; }
    bool incidental() const { return incidental_; }

private:
    Strings known() const;
    Value convert(const std::string& key, const Setting& given, const Value& like) const;

    std::string path_;
    Setting table_;
    bool incidental_;
    std::vector<Option> declared_;
    Strings accepted_;
};

}  // namespace lathe::host
