find_package(CLI11 REQUIRED)
find_package(spdlog REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(Threads REQUIRED)

file(GLOB engine_sources CONFIGURE_DEPENDS log.cpp process.cpp resources.cpp audit/*.cpp check/*.cpp config/*.cpp graph/*.cpp grid/*.cpp
     ranks/*.cpp registry/*.cpp scoring/*.cpp store/*.cpp train/*.cpp)
add_library(lathe_host STATIC ${engine_sources})
target_include_directories(lathe_host PUBLIC .)
target_compile_definitions(lathe_host PUBLIC LATHE_VERSION="${PROJECT_VERSION}")
target_link_libraries(lathe_host
  PUBLIC lathe::sdk nlohmann_json::nlohmann_json spdlog::spdlog Threads::Threads
  PRIVATE Boost::headers tomlplusplus::tomlplusplus xxhash ${CMAKE_DL_LIBS})

file(GLOB command_sources CONFIGURE_DEPENDS commands/*.cpp)
add_executable(lathe ${command_sources})
target_link_libraries(lathe PRIVATE lathe_host CLI11::CLI11)
install_binary(lathe bin)
