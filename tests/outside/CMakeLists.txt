cmake_minimum_required(VERSION 3.22)
project(absmax_fp4 CXX)
find_package(Lathe REQUIRED)
lathe_add_plugin(absmax_fp4 KERNELS absmax_fp4.cpp)
