# find_package(Lathe): the header-only SDK as lathe::sdk, and lathe_add_plugin(). Set LATHE_CUDA=OFF to skip nvcc.
include("${CMAKE_CURRENT_LIST_DIR}/LathePlugin.cmake")
option(LATHE_CUDA "Build CUDA kernels where nvcc is found" ON)
if(LATHE_CUDA)
  lathe_enable_cuda()
endif()
