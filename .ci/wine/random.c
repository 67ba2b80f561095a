/* Rust's libraries, such as safetensors, get random numbers from a DLL that Wine 8 lacks. */
unsigned char SystemFunction036(void *, unsigned long);

__declspec(dllexport) int ProcessPrng(void *data, unsigned long long size) {
    return SystemFunction036(data, size);
}
