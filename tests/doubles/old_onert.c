/* onert as it was before 1.30: it loads only a directory. It is linked to the real library, whose
 * path is REAL, and which serves every other call. */

#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>

int nnfw_load_model_from_file(void *session, const char *path)
{
    int (*load)(void *, const char *) = dlsym(dlopen(REAL, RTLD_NOW), __func__);
    DIR *directory = opendir(path);
    if (!directory) {
        fprintf(stderr, "invalid nnpackage directory: %s\n", path);
        return 1;
    }
    closedir(directory);
    return load(session, path);
}
