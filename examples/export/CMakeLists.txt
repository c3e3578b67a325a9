cmake_minimum_required(VERSION 3.16)
project(brake LANGUAGES C CXX)

set(GENERATED_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/generated" CACHE PATH "The output directory of generate.py")
add_subdirectory("${GENERATED_DIRECTORY}" generated)

add_executable(brake main.cpp)
target_compile_features(brake PRIVATE cxx_std_14)
target_link_libraries(brake PRIVATE flexqp::brake)
