// contacts.json: predictions beside the truth, for `lathe report`.
#pragma once

#include <filesystem>

#include "protein.hpp"

namespace lathe::contacts {

struct Prediction {
    const Protein* protein;
    Floats probabilities;
    Record precision;
};

// Replaces the file in one step.
void write_map_file(const std::filesystem::path& path, const std::string& run, int64_t step,
                    const std::vector<Protein>& fitted, const std::vector<Prediction>& predictions);

}  // namespace lathe::contacts
