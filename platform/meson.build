platform_includes = include_directories('include')
platform_dep = declare_dependency(
  link_with: static_library('platform', 'cgroup.c', 'files.c', include_directories: platform_includes),
  include_directories: platform_includes,
)
