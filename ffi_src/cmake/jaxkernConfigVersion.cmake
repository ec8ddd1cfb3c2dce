# Answers `find_package(jaxkern <version>)`. A release also builds what was written for earlier ones.

# The package's own version is in its __init__.py: beside this folder once installed, and further
# up in a checkout.
foreach(folder .. ../../jaxkern)
  if(EXISTS "${CMAKE_CURRENT_LIST_DIR}/${folder}/__init__.py")
    file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/${folder}/__init__.py" line REGEX "^__version__")
  endif()
endforeach()
string(REGEX MATCH "[0-9.]+" PACKAGE_VERSION "${line}")

set(PACKAGE_VERSION_COMPATIBLE TRUE)
if(PACKAGE_VERSION VERSION_LESS PACKAGE_FIND_VERSION
   OR (PACKAGE_FIND_VERSION_RANGE AND PACKAGE_VERSION VERSION_GREATER PACKAGE_FIND_VERSION_MAX)
   OR (PACKAGE_FIND_VERSION_RANGE_MAX STREQUAL "EXCLUDE"
       AND PACKAGE_VERSION VERSION_EQUAL PACKAGE_FIND_VERSION_MAX))
  set(PACKAGE_VERSION_COMPATIBLE FALSE)
endif()
if(PACKAGE_VERSION VERSION_EQUAL PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
