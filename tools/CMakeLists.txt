find_package(CLI11 REQUIRED)

# What the subcommands share. It sees only the installed API.
add_library(kvferry_kit STATIC
  kit/baseline_nccl.cpp kit/group.cpp
  kit/baseline_ring.cpp kit/baseline_socket.cpp kit/bench.cpp kit/gpu_limits.cpp kit/item.cpp kit/memory.cpp
  kit/message.cpp kit/kv_workloads.cpp kit/paged_cache.cpp
  kit/options.cpp kit/process.cpp kit/report.cpp kit/safetensors.cpp kit/system.cpp kit/usage.cpp kit/values.cpp)
target_include_directories(kvferry_kit PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kvferry_kit PUBLIC kvferry::kvferry fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS} rt)

add_executable(kvferry_command
  main.cpp bench_fanout.cpp bench_gpu.cpp bench_kv.cpp bench_rooms.cpp bench_write.cpp bootstrap.cpp demo_embeddings.cpp
  demo_kv.cpp receive.cpp send.cpp token.cpp)
target_link_libraries(kvferry_command PRIVATE kvferry_kit CLI11::CLI11)
set_target_properties(kvferry_command PROPERTIES OUTPUT_NAME kvferry)
install(TARGETS kvferry_command)
