// Hashes of the integers in a file. Runs store them, so the results must never change.
#pragma once

#include <span>

#include "content.hpp"
#include "ids.hpp"

namespace lathe {

// Reads the integers of `layout` in blocks of a fixed count, and chains what `hash_block` gives for their bytes.
uint64_t hash_blocks(const std::string& path, const IdLayout& layout, const OnProgress& on_progress,
                     const std::function<uint64_t(std::span<const std::byte>)>& hash_block);

// The same ids give the same hash, whatever their type and the file's header.
uint64_t hash_ids(const std::string& path, const IdLayout& layout, const OnProgress& on_progress);

std::shared_ptr<Content> content_of_ids(const MappedFile& file, const IdLayout& layout);

}  // namespace lathe
