-- What every worker does on a timer: say that it is alive, and recover what others have dropped.

local WORKERS = 'burnish:workers'         -- hash: name -> description
local ALIVE = 'burnish:workers:alive'     -- zset: name -> the end of its lease
local ALIVE_WITH_GPU = 'burnish:workers:gpu'

local function forget(worker)
  redis.call('HDEL', WORKERS, worker)
  redis.call('ZREM', ALIVE, worker)
  redis.call('ZREM', ALIVE_WITH_GPU, worker)
end

function operations.leave(call)
  forget(call.worker)
end

function operations.beat(call)
  forget(call.worker)
  redis.call('HSET', WORKERS, call.worker, call.description)
  redis.call('ZADD', ALIVE, now + call.lease, call.worker)
  if call.takes_gpu_work then redis.call('ZADD', ALIVE_WITH_GPU, now + call.lease, call.worker) end

  local lost, backlog = {}, {}
  for token, id in pairs(call.held) do
    if not renew(id, token, call.lease) then lost[#lost + 1] = token end
  end
  for _, queue in ipairs(call.queues) do backlog[queue] = redis.call('LLEN', queue) end
  return {lost = lost, backlog = backlog, gpu_workers = redis.call('ZCOUNT', ALIVE_WITH_GPU, now, '+inf')}
end

local function recover_from_lost_hosts(call)
  local recovered = expired(LEASES)
  for _, id in ipairs(recovered) do
    local job = load_job(id)
    if not job then
      redis.call('ZREM', LEASES, id)
    elseif job.outages + 1 < call.most_outages then
      job.outages = job.outages + 1
      give_back(id, job, call.lease * math.min((2 ^ (job.outages - 1) - 1) / 20, 1 / 4))
    else
      local cause = string.format('gave up after %d attempts: its worker %s was lost', call.most_outages, job.worker)
      job.token = nil
      finish(id, job, cjson.encode({format = 1, state = 'failed', cause = cause}))
    end
  end
  for _, batch in ipairs(expired(SUBMITTING)) do seal(batch) end
  for _, worker in ipairs(expired(ALIVE)) do forget(worker) end
  return recovered
end

-- A queued job whose place comes before the next message's has lost its own to some worker. If that
-- worker is well, it claims the job in a moment; if not, the job falls due.
local function watch_for_lost_messages(queue, grace)
  drop_stale_messages(queue)
  local place = next_message(queue)
  if not place then return end
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', queue .. ':places', '-inf', '(' .. place, 'LIMIT', 0, CHUNK)) do
    redis.call('ZREM', queue .. ':places', id)
    redis.call('ZADD', DUE, now + grace, id)
  end
end

function operations.reap(call)
  local recovered = call.trust_leases and recover_from_lost_hosts(call) or {}
  for _, queue in ipairs(call.queues) do watch_for_lost_messages(queue, call.lease / 4) end
  for _, id in ipairs(expired(DUE)) do
    redis.call('ZREM', DUE, id)
    local job = load_job(id)
    if is_queued(id, job) then publish_again(id, job) end
  end
  return recovered
end

function operations.workers()
  local workers, running = {}, {}
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', ALIVE, now, '+inf')) do
    workers[#workers + 1] = redis.call('HGET', WORKERS, name)
  end
  for _, id in ipairs(redis.call('ZRANGE', LEASES, 0, -1)) do
    local batch, index = split(id)
    local job, record = load_job(id), redis.call('HGET', key(batch, 'jobs'), index)
    if job then
      running[#running + 1] = {job.worker, batch .. ': ' .. (record and cjson.decode(record).name or index)}
    end
  end
  return {workers = workers, running = running}
end
