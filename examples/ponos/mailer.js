// A Ponos service that sends a receipt for each order.
// With --no-tasks it leaves its task queue to mailer.py.
const { randomUUID } = require('node:crypto')
const ponos = require('ponos')
const RabbitMQ = require('ponos/lib/rabbitmq')

const publisher = new RabbitMQ({
  name: 'mailer',
  tasks: ['receipt.send'],
  events: ['order.created', 'receipt.sent']
})

// By default, Ponos sends messages that have no id and do not survive a restart of RabbitMQ.
const properties = () => ({ persistent: true, messageId: randomUUID() })

// Ponos adds the TID of the job that is running to the body of whatever is published.
const onOrderCreated = job =>
  publisher.publishTask('receipt.send', { order_id: job.order_id }, properties())

const sendReceipt = job =>
  publisher.publishEvent('receipt.sent', { order_id: job.order_id, by: 'Ponos' }, properties())

const server = new ponos.Server({
  name: 'mailer',
  events: { 'order.created': onOrderCreated },
  tasks: process.argv.includes('--no-tasks') ? {} : { 'receipt.send': sendReceipt }
})

publisher.connect()
  .then(() => server.start())
  .then(() => console.log('mailer is ready'))
