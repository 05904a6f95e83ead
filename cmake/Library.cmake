# The shared library: every layer's objects behind the API.
get_property(layers GLOBAL PROPERTY kvferry_layers)
list(TRANSFORM layers REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
file(GLOB public_headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/kvferry/*.hpp)

add_library(kvferry SHARED ${objects})
add_library(kvferry::kvferry ALIAS kvferry)
target_link_libraries(kvferry PRIVATE ${layers})
target_include_directories(kvferry PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(kvferry PUBLIC cxx_std_20)
# Before 1.0, each minor release may break the ABI.
set_target_properties(kvferry PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# Hidden visibility alone still exports the standard library's templates and the classes nested in API
# classes, so a version script names what is left: the KVFERRY_API classes and free functions.
set(exported_classes "")
foreach(header IN LISTS public_headers)
  file(STRINGS ${header} classes REGEX "^(class|struct) KVFERRY_API ")
  list(TRANSFORM classes REPLACE "^[a-z]+ KVFERRY_API ([A-Za-z0-9]+).*" "\\1")
  foreach(class IN LISTS classes)
    set(name kvferry::${class})
    string(APPEND exported_classes "      ${name}::${class}*; ${name}::[!A-Z]*;\n"
                                   "      typeinfo*for?${name}; vtable?for?${name};\n")
  endforeach()
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${public_headers})
set(version_script ${PROJECT_BINARY_DIR}/exports.map)
configure_file(${CMAKE_CURRENT_LIST_DIR}/exports.map.in ${version_script} @ONLY)
target_link_options(kvferry PRIVATE "LINKER:--version-script=${version_script}")
set_property(TARGET kvferry APPEND PROPERTY LINK_DEPENDS ${version_script})
if(NOT KVFERRY_SANITIZE)  # Clang leaves a sanitizer's symbols to the program.
  target_link_options(kvferry PRIVATE LINKER:--no-undefined)
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kvferry)
install(TARGETS kvferry EXPORT kvferry INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${public_headers} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kvferry)
# The library passes no dependency on to its users, so the exported target is the whole package.
install(EXPORT kvferry NAMESPACE kvferry:: FILE kvferryConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(kvferryConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/kvferryConfigVersion.cmake DESTINATION ${package_folder})

# Programs defined after this find the library wherever the prefix is moved.
file(RELATIVE_PATH library_folder ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN/${library_folder}")
