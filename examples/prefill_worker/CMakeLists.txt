cmake_minimum_required(VERSION 3.22)
project(prefill_worker LANGUAGES CXX)

find_package(kvferry 0.1 REQUIRED)
find_package(Boost REQUIRED CONFIG)
find_package(spdlog REQUIRED)

add_executable(prefill_worker main.cpp)
target_link_libraries(prefill_worker PRIVATE kvferry::kvferry Boost::headers spdlog::spdlog)
