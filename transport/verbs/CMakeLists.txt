# Only the header is needed: the library is loaded at run time.
find_path(KVFERRY_VERBS_INCLUDE_DIR infiniband/verbs.h)
if(NOT KVFERRY_VERBS_INCLUDE_DIR)
  message(FATAL_ERROR "infiniband/verbs.h is missing: install libibverbs-dev (Fedora and RHEL: rdma-core-devel)")
endif()

target_include_directories(kvferry_transport SYSTEM PUBLIC ${KVFERRY_VERBS_INCLUDE_DIR})
target_sources(kvferry_transport PRIVATE
  api.cpp device.cpp endpoint.cpp fabric.cpp gpu_direct.cpp lane.cpp marks.cpp ports.cpp poster.cpp
  queues.cpp rings.cpp)
