// An experiment file, checked and turned into configured plugins.
#pragma once

#include <functional>
#include <optional>

#include "registry/instance.hpp"
#include "train/loss_scale.hpp"
#include "train/settings.hpp"

namespace lathe::host {

struct QuantizeTable {
    std::shared_ptr<Section> section;
    Selector selector;
    std::map<std::string, Instance> slots;
};

// A backward scheme with its regions, or an optimizer with its parameters.
struct Selected {
    Selector selector;
    Instance plugin;
};

// The one eligible plugin whose table selects `name`, or null. Two are refused, with `claim` as the verb.
const Instance* owner_of(const std::string& name, const std::vector<Selected>& tables,
                         const std::function<bool(const Instance&)>& eligible, const char* claim);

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
    std::shared_ptr<const Registry> shared_registry() const { return registry_; }
    const Section& section(const std::string& path) const;
    // Of a dotted key, or null.
    const Value* value_of(const std::string& key) const;
    // What the files and --set say of a dotted key, or null.
    const Setting* given(const std::string& key) const;
    // Whether it is an option or a table of this experiment.
    bool reads(const std::string& key) const;
    const std::vector<std::shared_ptr<Section>>& sections() const { return sections_; }

    // The plugins that decide the run's numbers.
    std::vector<const Instance*> decisive_plugins() const;
    // Whether another micro-batch would make it another method, and not only change its rounding or random numbers.
    bool depends_on_micro_batch() const;
    // For each key that a later release has added with a new behaviour as its default, the value that keeps the old
    // one.
    Record earlier_defaults() const;
    // With every default, as a file that runs from anywhere. `replaced` has other values for dotted keys.
    std::string resolved_toml(const Record& replaced = {}) const;
    // The same experiment after these KEY=VALUE.
    std::unique_ptr<Experiment> with(const Strings& overrides) const;

    int64_t seed;
    Instance model, data;
    TrainSettings train;
    Instance optimizer, schedule;
    EvalSettings eval;
    CheckpointSettings checkpoint;
    std::optional<Instance> objective;      // where samples are not trained on as the data gives them
    std::optional<Instance> router;         // where the model has experts
    std::optional<LossScaler> loss_scaler;  // in fp16
    std::vector<QuantizeTable> quantize;
    std::vector<Selected> backward, groups;
    std::vector<Instance> loggers, evaluators;

private:
    static std::shared_ptr<Section> read_root(const Setting& file);
    std::shared_ptr<Section> add_section(Section& parent, const std::string& key, bool incidental = false);
    Instance instantiate(const std::shared_ptr<Section>& section, const char* kind,
                         const std::string& default_type) const;
    std::shared_ptr<Section> optimizer_section();
    void read_groups();
    void read_objective();
    void read_router();
    void read_loss_scaler();
    void for_each_table(const char* group, bool incidental, const Strings& defaults,
                        const std::function<void(const std::shared_ptr<Section>&, const std::string&)>& read);
};

std::shared_ptr<Registry> registry_with(const Libraries& outside);

std::unique_ptr<Experiment> load_experiment(const fs::path& file, const Strings& overrides = {});

}  // namespace lathe::host
