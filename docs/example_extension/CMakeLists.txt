cmake_minimum_required(VERSION 3.26)
project(rms_norm LANGUAGES CXX)

find_package(jaxkern REQUIRED)
jaxkern_add_library(rms_norm SOURCES kernels/binding.cc CPU kernels/cpu.cc CUDA kernels/cuda.cu)
