set(pytest ${Python_EXECUTABLE} -m pytest -q)
set(gpu_tests ${CMAKE_CURRENT_SOURCE_DIR}/test_gpu.py)
set(properties LABELS python TIMEOUT 600 ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)

add_test(NAME python COMMAND ${pytest} ${CMAKE_CURRENT_SOURCE_DIR} --ignore ${gpu_tests})
set_tests_properties(python PROPERTIES ${properties})

if(TARGET kvferry_cuda_headers)
  add_test(NAME cuda_python COMMAND ${pytest} ${gpu_tests})
  set_tests_properties(cuda_python PROPERTIES ${properties}
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:kvferry_driver_double>)
endif()
