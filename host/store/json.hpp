// JSON, for the few files that need it.
#pragma once

#include <lathe/record.hpp>
#include <nlohmann/json.hpp>

namespace lathe::host {

using Json = nlohmann::ordered_json;

inline Json to_json(const Value& value) {
    return std::visit(
        []<class T>(const T& held) {
            if constexpr (std::is_constructible_v<Json, T>) {
                return Json(held);
            } else {
                return Json();
            }
        },
        value);
}

inline Json to_json(const Record& record) {
    Json object = Json::object();
    for (const auto& [key, value] : record) object[key] = to_json(value);
    return object;
}

// Bytes that are not UTF-8, as a path may hold, become U+FFFD.
inline std::string json_text(const Json& json) {
    return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace lathe::host
