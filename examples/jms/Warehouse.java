import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.jms.admin.RMQConnectionFactory;
import com.rabbitmq.jms.admin.RMQDestination;
import jakarta.jms.Destination;
import jakarta.jms.JMSContext;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;

/** A JMS service that ships the orders of shop.py. Its argument is the broker's URL. */
public class Warehouse {
    static final String QUEUE = "warehouse.orders";

    // The arguments are a name of your choice, an exchange, a routing key and a queue to read.
    static final Destination ORDERS = new RMQDestination("orders", null, null, QUEUE);
    static final Destination CHARGE = new RMQDestination("charge", "", "shop.card.charge", null);
    static final Destination SHIPPED = new RMQDestination("shipped", "order.shipped", "", null);

    public static void main(String[] args) throws Exception {
        subscribe(args[0], List.of("order.created", "order.cancelled"));
        var factory = new RMQConnectionFactory();
        factory.setUri(args[0]);
        // A commit waits for RabbitMQ to store what was sent. A send alone does not.
        try (var context = factory.createContext(JMSContext.SESSION_TRANSACTED)) {
            var orders = context.createConsumer(ORDERS);
            System.out.println("warehouse is ready");
            while (true) {
                handle(context, orders.receive());
                context.commit();
            }
        }
    }

    static void handle(JMSContext context, Message event) throws JMSException {
        var json = new String(event.getBody(byte[].class), StandardCharsets.UTF_8);
        System.out.printf("got %s %s as %s in flow %s%n",
                event.getJMSType(), json, event.getJMSMessageID(), event.getJMSCorrelationID());
        if (event.getJMSType().equals("order.created")) {
            // The task and the event have the same fields as the order, so its JSON serves both.
            send(context, CHARGE, json, event);
            send(context, SHIPPED, json, event);
        }
    }

    static void send(JMSContext context, Destination to, String json, Message cause)
            throws JMSException {
        var message = context.createTextMessage(json);
        message.setJMSCorrelationID(cause.getJMSCorrelationID());
        message.setStringProperty("postroad-parent-id", cause.getJMSMessageID());
        context.createProducer().send(to, message);
        System.out.printf("sent %s%n", message.getJMSMessageID());
    }

    /** JMS cannot declare an AMQP destination, so this uses the AMQP client beneath it. */
    static void subscribe(String url, List<String> events) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(url);
        try (var connection = factory.newConnection()) {
            var channel = connection.createChannel();
            channel.queueDeclare(QUEUE, true, false, false, Map.of("x-queue-type", "quorum"));
            for (var event : events) {
                channel.exchangeDeclare(event, "fanout", true);
                channel.queueBind(QUEUE, event, "");
            }
        }
    }
}
