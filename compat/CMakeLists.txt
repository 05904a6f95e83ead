add_library(tokenspeed_transfer_engine SHARED tokenspeed_transfer_engine.cpp)
target_include_directories(tokenspeed_transfer_engine PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(tokenspeed_transfer_engine PRIVATE kvferry::kvferry)
target_link_options(tokenspeed_transfer_engine PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(tokenspeed_transfer_engine PROPERTIES
  INSTALL_RPATH "$ORIGIN" LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS tokenspeed_transfer_engine)
install(FILES tokenspeed_transfer_engine.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
