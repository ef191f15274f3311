#include "probe.hpp"

namespace lathe::host {

Floats Probe::forward(const Record& sample, const std::string& output) {
    Engine& engine = session_.engine;
    if (!programs_.contains(output)) programs_.emplace(output, engine.load(session_.tracer.probe(output)));
    for (const Field& field : session_.data.fields()) {
        if (field.type.dtype == f32) {
            const auto values = sample.get<Floats>(field.name);
            engine.write(field.variable(1), std::vector<float>(values.begin(), values.end()));
        } else {
            const auto ids = sample.get<Ints>(field.name);
            engine.write(field.variable(1), std::vector<int32_t>(ids.begin(), ids.end()));
        }
    }
    engine.write("clock", std::vector<Clock>{{}});
    programs_.at(output).at(Phase::micro_batch).run();
    const std::vector<float> values = engine.read_floats("probe." + output);
    return {values.begin(), values.end()};
}

}  // namespace lathe::host
