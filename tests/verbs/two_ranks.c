/* Two MPI ranks trade checked messages, and work on each other's memory. Python would take minutes in the guest. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 100000 };

#define CHECK(condition) do { \
	if (!(condition)) { \
		fprintf(stderr, "line %d: not true: %s\n", __LINE__, #condition); \
		MPI_Abort(MPI_COMM_WORLD, 1); \
	} \
} while (0)

int main(void)
{
	int rank;
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	int peer = 1 - rank;
	long *out = calloc(MOST, sizeof *out), *in = calloc(MOST, sizeof *in);
	for (int count = 1; count <= MOST; count *= 10) {
		for (int i = 0; i < count; i++)
			out[i] = i + count + rank;
		MPI_Sendrecv(out, count, MPI_LONG, peer, 0, in, count, MPI_LONG, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		for (int i = 0; i < count; i++)
			CHECK(in[i] == i + count + peer);
	}

	MPI_Win window;
	MPI_Win_create(in, MOST * sizeof *in, sizeof *in, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	for (int round = 0; round < 3; round++) {
		for (int i = 0; i < MOST; i++)
			out[i] = i + round + rank;
		MPI_Win_fence(0, window);
		MPI_Put(out, MOST, MPI_LONG, peer, 0, MOST, MPI_LONG, window);
		MPI_Win_fence(0, window);
		MPI_Accumulate(out, 100, MPI_LONG, peer, 0, 100, MPI_LONG, MPI_SUM, window);
		MPI_Win_fence(0, window);
		for (int i = 0; i < MOST; i++)
			CHECK(in[i] == (i < 100 ? 2 : 1) * (i + round + peer));
	}
	MPI_Win_free(&window);

	int ranks = 0;
	MPI_Allreduce(&(int){ 1 }, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks agree\n", ranks);
	return MPI_Finalize();
}
