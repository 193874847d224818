platform_includes = include_directories('include')
platform_sources = files('cgroup.c', 'files.c', 'pages.c', 'process.c')
platform_dep = declare_dependency(
  link_with: static_library(
    'platform',
    platform_sources,
    include_directories: platform_includes,
    gnu_symbol_visibility: 'hidden',
    pic: true,
  ),
  include_directories: platform_includes,
)
