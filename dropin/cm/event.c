// Event channels, and the waiting that synchronous IDs do on theirs.
#include <fcntl.h>
#include <unistd.h>

#include "cm.h"

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct vb_event_channel *made = calloc(1, sizeof *made);
	if (!made)
		return NULL;
	made->channel.fd = vb_ticket_fd();
	return vb_or_null(made->channel.fd < 0 ? errno : 0, made);
}

int vb_use_channel(struct rdma_event_channel *channel, const char *call)
{
	struct vb_event_channel *ours = (struct vb_event_channel *)channel;
	unsigned generation = 0;
	if (__atomic_compare_exchange_n(&ours->generation, &generation, vb_generation, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
		generation = vb_generation;
	return (generation == vb_generation ? vb_start() : vb_usable(generation, call)) ?: VB_ENGINE(vbCreateEventChannel, ours);
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	struct vb_event_channel *ours = (struct vb_event_channel *)channel;
	if (!channel)
		return;
	if (ours->generation == vb_generation && ours->handle && !vb_usable(ours->generation, __func__))
		VB_ENGINE(vbDestroyEventChannel, ours);
	close(__atomic_exchange_n(&channel->fd, -1, __ATOMIC_RELAXED));
	// Programs such as rping destroy a channel that another thread is about to read. The memory lasts until the next
	// channel is destroyed, so that the thread gets EBADF, and neither garbage nor a descriptor that has been reused.
	static struct vb_event_channel *last;
	free(__atomic_exchange_n(&last, ours, __ATOMIC_ACQ_REL));
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	struct vb_event_channel *ours = (struct vb_event_channel *)channel;
	if (!channel || !event)
		return vb_minus_one(EINVAL);
	// The wait may begin before the channel's first ID, and so before the engine, in another thread, is started.
	int error = ours->generation && ours->generation != vb_generation ? vb_usable(ours->generation, __func__) : 0;
	if (!error && vb_started() && !(fcntl(channel->fd, F_GETFL) & O_NONBLOCK))
		error = vb_usable(vb_generation, __func__) ?: VB_ENGINE(vbRest);
	while (!error && !(error = vb_take_ticket(channel->fd))) {
		struct vb_cm_event *next = calloc(1, sizeof *next);
		if (!(error = next ? vb_usable(ours->generation, __func__) ?: VB_ENGINE(vbNextCMEvent, ours, next) : ENOMEM)) {
			*event = &next->event;
			break;
		}
		free(next);
		error = error == EAGAIN ? 0 : error;
	}
	if (error)
		return vb_minus_one(error);
	// A synchronous listener's requests are synchronous too.
	struct rdma_cm_id *listener = (*event)->listen_id, *request = (*event)->id;
	if (listener && vb_id_of(listener)->synchronous && rdma_migrate_id(request, NULL)) {
		error = errno;
		rdma_ack_cm_event(*event);
		rdma_destroy_id(request);
	}
	return vb_minus_one(error);
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	if (!event)
		return vb_minus_one(EINVAL);
	struct vb_id *id = ((struct vb_cm_event *)event)->counted;
	if (id && id->generation == vb_generation)
		vb_acknowledge(&id->mutex, &id->cond, &id->events_completed, 1);
	free(event);
	return 0;
}

void vb_drop_event(struct rdma_cm_id *id)
{
	if (id->event)
		rdma_ack_cm_event(id->event);
	id->event = NULL;
}

int vb_finish(struct rdma_cm_id *id, int error)
{
	if (error || !vb_id_of(id)->synchronous)
		return vb_minus_one(error);
	vb_drop_event(id);
	if (rdma_get_cm_event(id->channel, &id->event))
		return -1;
	return vb_minus_one(id->event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : abs(id->event->status));
}

const char *rdma_event_str(enum rdma_cm_event_type event)
{
#define NAME(name) [RDMA_CM_EVENT_##name] = "RDMA_CM_EVENT_" #name
	static const char *const names[] = {
		NAME(ADDR_RESOLVED), NAME(ADDR_ERROR), NAME(ROUTE_RESOLVED), NAME(ROUTE_ERROR), NAME(CONNECT_REQUEST),
		NAME(CONNECT_RESPONSE), NAME(CONNECT_ERROR), NAME(UNREACHABLE), NAME(REJECTED), NAME(ESTABLISHED),
		NAME(DISCONNECTED), NAME(DEVICE_REMOVAL), NAME(MULTICAST_JOIN), NAME(MULTICAST_ERROR), NAME(ADDR_CHANGE),
		NAME(TIMEWAIT_EXIT),
	};
	return (unsigned)event < sizeof names / sizeof *names ? names[event] : "UNKNOWN EVENT";
}
