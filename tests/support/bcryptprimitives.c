// For tests/wine.sh. Rust's standard library asks Windows for ProcessPrng, which Wine 8 lacks.
#include <windows.h>

BOOLEAN NTAPI SystemFunction036(void *buffer, ULONG size);  // RtlGenRandom

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *data, SIZE_T size) {
    return SystemFunction036(data, (ULONG)size);
}
