// The one file that includes TOML++, which is slow to compile.
#include <toml++/toml.h>

#include <fstream>

#include "setting.hpp"

namespace lathe::host {
namespace {

std::string place(const fs::path& file, const toml::source_region& source) {
    return file.empty() ? "--set" : text(file.string(), ':', source.begin.line);
}

int64_t sources_parsed = 0;

Setting convert(const toml::node& node, const fs::path& file) {
    Setting setting;
    setting.order = {sources_parsed, node.source().begin.line, node.source().begin.column};
    setting.origin = place(file, node.source());
    setting.base = file.empty() ? fs::current_path() : fs::weakly_canonical(fs::absolute(file).parent_path());
    if (const toml::table* table = node.as_table()) {
        setting.inline_table = table->is_inline();
        for (const auto& [key, value] : *table) setting.entries.emplace(key.str(), convert(value, file));
        return setting;
    }
    if (const toml::array* array = node.as_array()) {
        setting.kind = Setting::Kind::list;
        for (const toml::node& item : *array) setting.items.push_back(convert(item, file));
        return setting;
    }
    setting.kind = Setting::Kind::scalar;
    node.visit([&]<class T>(const T& value) {
        if constexpr (toml::is_number<T> || toml::is_boolean<T> || toml::is_string<T>) {
            setting.scalar = value.get();
        } else {
            throw BadInput(setting.origin + ": no setting takes a date or time; put it in quotes");
        }
    });
    return setting;
}

Setting read_with_parents(const fs::path& file, std::vector<fs::path>& chain, const std::string& named_at);

Setting read_listed(const Setting& listed, const fs::path& folder, std::vector<fs::path>& chain, const char* key) {
    const std::string where = text(listed.origin, ": ", key, toml_text(listed), ": ");
    Setting merged;
    for (const Setting& parent : listed.kind == Setting::Kind::list ? listed.items : std::vector{listed}) {
        const auto* name = std::get_if<std::string>(&parent.scalar);
        require(name != nullptr, where, "must be a file name or a list of them");
        merged.merge(read_with_parents(folder / *name, chain, where));
    }
    return merged;
}

Setting read_with_parents(const fs::path& file, std::vector<fs::path>& chain, const std::string& named_at) {
    std::ifstream stream(file, std::ios::binary);
    require(stream && fs::is_regular_file(file), named_at, "cannot read the experiment file ", file.string());
    const bool cycle =
        std::any_of(chain.begin(), chain.end(), [&](const fs::path& seen) { return fs::equivalent(seen, file); });
    chain.push_back(file);
    require(!cycle, named_at, "a cycle: ", join(chain, " extends "));

    Setting own = parse_toml(std::string(std::istreambuf_iterator<char>(stream), {}), file);
    const auto parents = own.entries.extract("extends");
    Setting merged = parents ? read_listed(parents.mapped(), file.parent_path(), chain, "extends = ") : Setting();
    merged.origin = file.string();
    merged.merge(own);
    chain.pop_back();
    return merged;
}

}  // namespace

Setting parse_toml(const std::string& source, const fs::path& file) {
    ++sources_parsed;
    try {
        return convert(toml::parse(source), file);
    } catch (const toml::parse_error& error) {
        throw BadInput(text(place(file, error.source()), ": ", error.description()));
    }
}

Setting parse_override(const std::string& assignment) {
    const size_t equals = assignment.find('=');
    require(equals != std::string::npos, "--set ", assignment, ": expected KEY=VALUE");
    // The shell has usually eaten the quotes of a word, but a list or table is never meant as one.
    const std::string value = assignment.substr(equals + 1);
    const bool structured = !value.empty() && std::string_view("[{\"'").find(value.front()) != std::string_view::npos;
    std::string cause;
    ++sources_parsed;
    for (const std::string& written : {value, structured ? value : toml_text(Value(value))}) {
        try {
            return convert(toml::parse(assignment.substr(0, equals + 1) + written), {});
        } catch (const toml::parse_error& error) {
            cause = error.description();
        }
    }
    throw BadInput(text("--set ", assignment, ": ", cause));
}

Setting read_parents(const Setting& listed) {
    std::vector<fs::path> chain;
    return read_listed(listed, listed.base, chain, "");
}

Setting read_experiment(const fs::path& file, const Strings& overrides) {
    std::vector<fs::path> chain;
    Setting experiment = read_with_parents(file, chain, "");
    for (const std::string& assignment : overrides) experiment.merge(parse_override(assignment));
    return experiment;
}

}  // namespace lathe::host
