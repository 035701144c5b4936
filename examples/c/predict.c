/* Sends a picture to the service, and prints its answer, which is JSON.
 *
 *   cc -o predict predict.c -lcurl
 *   ./predict /run/inference-engine/http digits ../digits/seven.png
 *   ./predict /run/inference-engine/http detector frame.nv12 'size=640x480&color=nv12'
 */
#include <curl/curl.h>
#include <stdio.h>
#include <sys/stat.h>

int main(int argc, char **argv)
{
    if (argc != 4 && argc != 5) {
        fprintf(stderr, "usage: %s SOCKET MODEL PICTURE [QUERY]\n", argv[0]);
        return 2;
    }
    struct stat file;
    FILE *picture = fopen(argv[3], "rb");
    if (!picture || fstat(fileno(picture), &file) != 0) {
        perror(argv[3]);
        return 1;
    }

    /* A program that makes many calls should keep this handle, which keeps the connection. */
    CURL *curl = curl_easy_init();
    if (!curl)
        return 1;
    char url[1024], *model = curl_easy_escape(curl, argv[2], 0);
    snprintf(url, sizeof url, "http://localhost/v2/models/%s/predict?%s", model,
             argc == 5 ? argv[4] : "");
    curl_free(model);

    curl_easy_setopt(curl, CURLOPT_UNIX_SOCKET_PATH, argv[1]);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_POST, 1L);
    /* For a frame in memory, give CURLOPT_POSTFIELDS its address in place of this. */
    curl_easy_setopt(curl, CURLOPT_READDATA, picture);
    curl_easy_setopt(curl, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)file.st_size);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 60L);

    long status = 0;
    CURLcode result = curl_easy_perform(curl); /* It writes the answer to stdout. */
    if (result == CURLE_OK)
        curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    else
        fprintf(stderr, "%s: %s\n", argv[1], curl_easy_strerror(result));

    curl_easy_cleanup(curl);
    fclose(picture);
    return status == 200 ? 0 : 1;
}
