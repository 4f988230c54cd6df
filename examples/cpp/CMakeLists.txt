cmake_minimum_required(VERSION 3.22)
project(reshard LANGUAGES CXX)

find_package(shardkeep REQUIRED)
find_package(Threads REQUIRED)
add_executable(reshard reshard.cc)
target_link_libraries(reshard PRIVATE shardkeep::shardkeep Threads::Threads)
