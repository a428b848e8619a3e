cmake_minimum_required(VERSION 3.21)
project(sooner LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

set(SOONER_VARIANTS "" CACHE STRING "The kernel variants to build beside the portable one; by default, all")
option(SOONER_MODULES "Build the Python modules, and not only the kernels and their checks" ON)
if(SOONER_MODULES)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
endif()

option(SOONER_SANITIZE "Build with AddressSanitizer, for `make fuzz`" OFF)
if(SOONER_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address)
else()
  add_compile_options(-O3)
endif()

add_subdirectory(csrc/kernels)
if(SOONER_MODULES)
  add_subdirectory(csrc/planning)
  add_subdirectory(csrc/suffix)
endif()
if(EXISTS ${PROJECT_SOURCE_DIR}/tests/native/CMakeLists.txt)  # A container's build leaves the tests out.
  add_subdirectory(tests/native EXCLUDE_FROM_ALL)
endif()
