find_package(Catch2 QUIET)
if(NOT Catch2_FOUND)
  message(NOTICE "kvferry: the tests are left out, because Catch2 is not installed")
  return()
endif()

add_library(kvferry_testing STATIC common/main.cpp)
target_include_directories(kvferry_testing PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kvferry_testing PUBLIC Catch2::Catch2 kvferry_api)
target_compile_definitions(kvferry_testing PUBLIC CATCH_MAJOR=${Catch2_VERSION_MAJOR})
# Tests are built without optimisation, which halves the build time.
target_compile_options(kvferry_testing PUBLIC -O0)

# kvferry_test(NAME SOURCES file... LIBRARIES library... [VERBS])
#
# Makes the program bin/test_NAME. With VERBS, it is run a second time on an RDMA device, with
# KVFERRY_TEST_VERBS=1 and only the cases tagged [transports] or [verbs].
function(kvferry_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "VERBS" "" "SOURCES;LIBRARIES")
  add_executable(test_${name} ${test_SOURCES})
  target_link_libraries(test_${name} PRIVATE kvferry_testing ${test_LIBRARIES})
  add_test(NAME ${name} COMMAND test_${name} "~[verbs]")
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  if(test_VERBS)
    set_property(GLOBAL APPEND PROPERTY kvferry_verbs_tests test_${name})
  endif()
endfunction()

# As kvferry_test(), for a program that is run on the double of the CUDA driver. It needs the toolkit's headers.
function(kvferry_gpu_test name)
  if(NOT TARGET kvferry_cuda_headers)
    return()
  endif()
  kvferry_test(${name} ${ARGN})
  target_link_libraries(test_${name} PRIVATE kvferry_cuda_headers)
  add_dependencies(test_${name} kvferry_driver_double)
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:kvferry_driver_double>)
endfunction()

if(KVFERRY_PYTHON)
  add_subdirectory(python)
endif()
# The harness comes last, because it runs the VERBS programs of the others.
foreach(folder support control transport bootstrap engine compat tools install harness)
  add_subdirectory(${folder})
endforeach()
