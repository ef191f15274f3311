// An experiment file, checked and turned into configured plugins.
#pragma once

#include <functional>

#include "registry/instance.hpp"
#include "train/settings.hpp"

namespace lathe::host {

struct QuantizeTable {
    std::shared_ptr<Section> section;
    Selector selector;
    std::map<std::string, Instance> slots;
};

struct SchemeTable {
    Selector selector;
    Instance scheme;
};

class Experiment {
    // Declared first: the members below add to them as they are initialised.
    std::shared_ptr<const Registry> registry_;
    std::vector<std::shared_ptr<Section>> sections_;
    std::shared_ptr<Section> root_;

public:
    Experiment(const Setting& file, std::shared_ptr<const Registry> registry);
    Experiment(const Experiment&) = delete;
    Experiment& operator=(const Experiment&) = delete;

    const Registry& registry() const { return *registry_; }
    const Section& section(const std::string& path) const;
    const std::vector<std::shared_ptr<Section>>& sections() const { return sections_; }

    // The plugins that decide the run's numbers.
    std::vector<const Instance*> decisive_plugins() const;
    // With every default, as a file that runs from anywhere.
    std::string resolved_toml() const;

    int64_t seed;
    Instance model, data;
    TrainSettings train;
    Instance optimizer, schedule;
    EvalSettings eval;
    CheckpointSettings checkpoint;
    std::vector<QuantizeTable> quantize;
    std::vector<SchemeTable> backward;
    std::vector<Instance> loggers, evaluators;

private:
    static std::shared_ptr<Section> read_root(const Setting& file);
    std::shared_ptr<Section> add_section(Section& parent, const std::string& key, bool incidental = false);
    Instance instantiate(const std::shared_ptr<Section>& section, const char* kind,
                         const std::string& default_type) const;
    void for_each_table(const char* group, bool incidental, const Strings& defaults,
                        const std::function<void(const std::shared_ptr<Section>&, const std::string&)>& read);
};

// With the plugins beside the file.
std::unique_ptr<Experiment> load_experiment(const fs::path& file, const Strings& overrides = {});

}  // namespace lathe::host
