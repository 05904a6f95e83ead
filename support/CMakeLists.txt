kvferry_layer(support
  SOURCES address.cpp batch.cpp descriptor.cpp interrupt.cpp library.cpp log.cpp passing.cpp secret.cpp
          text.cpp vocabulary.cpp
  LIBRARIES Boost::headers spdlog::spdlog PkgConfig::sodium ${CMAKE_DL_LIBS})
