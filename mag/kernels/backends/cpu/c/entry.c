// What Python calls. The compiler's command line defines KERNELS as X(Name) for each `run_Name`.

#define X(name) KERNEL_##name,
enum { KERNELS };
#undef X

#define X(name) #name " "
EXPORT const char *mag_kernels(void) { return KERNELS; }
#undef X

EXPORT void mag_run(Pool *pool, const Launch *launches, int64_t count) {
    uint32_t mode = flush_denormals();
    for (const Launch *launch = launches; launch < launches + count; launch++) {
        switch (launch->kernel) {
#define X(name) \
    case KERNEL_##name: run_##name(pool, launch->record); break;
            KERNELS
#undef X
        }
    }
    set_float_mode(mode);
}
