kvferry_test(bootstrap
  SOURCES client_test.cpp directory_test.cpp http_test.cpp service_test.cpp
  LIBRARIES kvferry_bootstrap)
