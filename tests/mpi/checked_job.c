/* An MPI job that checks exchanges, a window and an allreduce, round after round, until there is a file "stop".
 * Rank 0 adds each round's number to "rounds". While there is a file "compute", no rank calls MPI.
 * The job exits with the status that is its argument. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST = 40000 };

#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
		MPI_Abort(MPI_COMM_WORLD, 1); \
	} \
} while (0)

static long out[MOST], in[MOST], exposed[MOST];

int main(int argc, char **argv)
{
	int rank, ranks;
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
	int rounds = rank ? -1 : open("rounds", O_WRONLY | O_CREAT | O_APPEND, 0644);
	MPI_Win window;
	MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

	for (long round = 0, sums[2] = { 0 }; !sums[1]; round++) {
		int count = (int[]){ 1, 500, 9000, MOST }[round % 4];
		for (int i = 0; i < count; i++)
			out[i] = i + round + rank;
		MPI_Request requests[2];
		MPI_Irecv(in, count, MPI_LONG, last, 0, MPI_COMM_WORLD, &requests[0]);
		MPI_Isend(out, count, MPI_LONG, next, 0, MPI_COMM_WORLD, &requests[1]);
		while (!access("compute", F_OK))
			usleep(1000);
		MPI_Waitall(2, requests, (MPI_Status[2]){ 0 });
		MPI_Win_fence(0, window);
		MPI_Put(out, count, MPI_LONG, next, 0, count, MPI_LONG, window);
		MPI_Win_fence(0, window);
		MPI_Accumulate(out, 1, MPI_LONG, next, 0, 1, MPI_LONG, MPI_SUM, window);
		MPI_Win_fence(0, window);
		for (int i = 0; i < count; i++)
			CHECK(in[i] == i + round + last && exposed[i] == (i ? 1 : 2) * in[i]);
		MPI_Allreduce((long[]){ round, !access("stop", F_OK) }, sums, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		CHECK(sums[0] == round * ranks);
		if (!rank)
			dprintf(rounds, "%ld\n", round);
	}
	MPI_Win_free(&window);
	if (!rank)
		printf("%d ranks agree\n", ranks);
	MPI_Finalize();
	return argc > 1 ? atoi(argv[1]) : 0;
}
