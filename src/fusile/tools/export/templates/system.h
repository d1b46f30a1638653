/* What a library asks of the system and the processor. The generated code asks for threads and memory itself. */

typedef struct { const char *start; uint64_t size; } mapping;

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef SRWLOCK lock;
static void make_lock(lock *it) { InitializeSRWLock(it); }
static void take_lock(lock *it) { AcquireSRWLockExclusive(it); }
static void drop_lock(lock *it) { ReleaseSRWLockExclusive(it); }
static int64_t process_number(void) { return GetCurrentProcessId(); }
static int64_t count_cores(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }

static int64_t memory_size(void) {
    MEMORYSTATUSEX status = {sizeof status};
    GlobalMemoryStatusEx(&status);
    return status.ullTotalPhys;
}

/* The path is in UTF-8. An empty file is opened, but has no start. */
static int map_file(const char *path, mapping *found) {
    wchar_t wide[32768];
    LARGE_INTEGER size = {0};
    if (!MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, sizeof wide / sizeof *wide)) return 0;
    HANDLE file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    if (file == INVALID_HANDLE_VALUE) return 0;
    GetFileSizeEx(file, &size);
    HANDLE section = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
    *found = (mapping){section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0) : NULL, size.QuadPart};
    if (section) CloseHandle(section);
    CloseHandle(file);
    return 1;
}

static void unmap_file(mapping file) {
    if (file.start) UnmapViewOfFile(file.start);
}
#else
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef pthread_mutex_t lock;
static void make_lock(lock *it) { pthread_mutex_init(it, NULL); }
static void take_lock(lock *it) { pthread_mutex_lock(it); }
static void drop_lock(lock *it) { pthread_mutex_unlock(it); }
static int64_t process_number(void) { return getpid(); }
static int64_t memory_size(void) { return (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

static int64_t count_cores(void) {
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

/* An empty file is opened, but has no start. */
static int map_file(const char *path, mapping *found) {
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return 0;
    int regular = !fstat(file, &status) && S_ISREG(status.st_mode);
    if (regular) {
        void *start = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
        *found = (mapping){start == MAP_FAILED ? NULL : start, status.st_size};
#ifdef __linux__
        if (found->start) madvise(start, found->size, MADV_HUGEPAGE);
#endif
    }
    close(file);
    return regular;
}

static void unmap_file(mapping file) {
    if (file.start) munmap((void *)file.start, file.size);
}
#endif

#ifdef __x86_64__
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
#define CPUID(leaf, subleaf, word, bit) (processor_word(leaf, subleaf, word) >> (bit) & 1)

static inline unsigned processor_word(unsigned leaf, unsigned subleaf, int word) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, words + EAX, words + EBX, words + ECX, words + EDX);
    return words[word];
}

/* Whether the system keeps these sets of registers when it switches threads. */
static inline int system_saves(unsigned sets) {
    unsigned low = 0, high;
    if (CPUID(1, 0, ECX, 27)) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & sets) == sets;
}

/* Linux wants a process to ask for AMX's registers, since they enlarge a signal's frame. */
static inline int may_use_tiles(void) {
#ifdef __linux__
    enum { ARCH_PRCTL = 158, REQUEST_STATE = 0x1023, TILE_DATA = 18 };
    return !syscall(ARCH_PRCTL, REQUEST_STATE, TILE_DATA);
#else
    return 1;
#endif
}
#elif defined(__APPLE__)
#include <sys/sysctl.h>

static inline int has_option(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}
#else
#include <sys/auxv.h>
#endif
