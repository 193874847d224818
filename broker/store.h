/* The --hugetlbfs folder; docs/region-files.md describes its files. Without that option, every
 * function here that writes succeeds and does nothing.
 *
 * A container's terms decide who may open it, so they cannot live in a region that its clients
 * write. They are the name of an empty file, which costs no huge page and appears atomically. */
#pragma once

#include "options.h"

#include <shm/definition.h>

struct store {
    const char *path; /* NULL without the option */
    int folder;
    bool is_hugetlb;
};

struct container_terms {
    char name[SHM_MAX_CONTAINER_NAME + 1];
    uint32_t owner;
    uint32_t group;
    uint32_t place;
    uint64_t quota; /* 0: none */
    bool kept;      /* created on purpose, so it stays when it is unused */
};

/* What names a container's files. */
struct store_entry {
    struct container_terms terms;
    uint64_t instance;
    bool removed; /* its name is free, and it goes with its last member */
};

enum store_file_kind {
    STORE_RECORD,
    STORE_REGION,
    STORE_UNFINISHED,
    STORE_TOMBSTONE,
    STORE_UNKNOWN
};

struct store_file {
    const char *name;
    uint64_t bytes;
    bool has_holes;
    uint64_t instance;
    uint32_t region;
    struct container_terms terms;
};

typedef void store_visitor(const struct store_file *file, void *context);

bool store_open(struct store *store, struct options *options);
int store_open_file(const struct store *store, const char *name);
int store_create_region(const struct store *store, const struct store_entry *entry,
                        uint32_t number);
int store_commit_region(const struct store *store, const struct store_entry *entry,
                        uint32_t number);
void store_erase_region(const struct store *store, const struct store_entry *entry,
                        uint32_t number);
int store_record(const struct store *store, const struct store_entry *entry,
                 const struct container_terms *terms);
/* Lists the folder for the regions, and then ends the removal. */
void store_finish_removal(const struct store *store, uint64_t instance);
/* A client proves to a later broker that it lives by keeping this descriptor, which locks its
 * slot's byte of the root's file. The kernel drops the lock at its exit or exec. */
int store_open_presence(const struct store *store, const struct store_entry *entry, uint32_t slot);
bool store_is_present(int root_fd, uint32_t slot);
int store_watch_for_closes(const struct store *store);
bool store_scan(const struct store *store, enum store_file_kind kind, store_visitor *visit,
                void *context);
void store_unlink(const struct store *store, const struct store_file *file);
/* The commit of a removal: a broker that finds its tombstone finishes it. */
void store_begin_removal(const struct store *store, const struct store_entry *entry);
void store_end_removal(const struct store *store, const struct store_entry *entry);
