/* Zig finds, locks, deletes and renames files by calls that Wine 8 lacks. These stand in. */
#include <windows.h>
#include <winternl.h>

enum { DISPOSITION_EX = 64, RENAME_EX = 65 };

/* Only one compiler runs at a time, so it needs no locks. */
NTSTATUS NoLock(void) { return 0; }

/* Given this answer, as on a FAT disk, Zig falls back on the older calls. */
NTSTATUS SetInformation(HANDLE file, IO_STATUS_BLOCK *status, void *data, ULONG size, int kind) {
    if (kind == DISPOSITION_EX || kind == RENAME_EX) return STATUS_INVALID_PARAMETER;
    return NtSetInformationFile(file, status, data, size, kind);
}

/* Wine 8 does not find a file by a name relative to an open folder unless it opens that file. */
NTSTATUS QueryAttributes(OBJECT_ATTRIBUTES *name, FILE_BASIC_INFORMATION *found) {
    HANDLE file;
    IO_STATUS_BLOCK io;
    NTSTATUS status = NtOpenFile(&file, FILE_READ_ATTRIBUTES, name, &io, FILE_SHARE_VALID_FLAGS, 0);
    if (status) return status;
    status = NtQueryInformationFile(file, &io, found, sizeof *found, FileBasicInformation);
    NtClose(file);
    return status;
}
